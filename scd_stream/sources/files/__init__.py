"""Readers for CSV, TSV, JSON, Excel, Parquet and Avro files."""
