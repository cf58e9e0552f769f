"""RocksDB and the layout of its keys."""
