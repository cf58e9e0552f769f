"""The embedded backend: all shards in one process, with outputs in files."""
