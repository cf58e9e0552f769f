"""Encodes rows and reports for the output topics, and exports rows to files."""
