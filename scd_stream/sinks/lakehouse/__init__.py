"""The sink for Iceberg and Delta tables. `sink` has the shared logic, and `delta` and `iceberg` commit its files."""
