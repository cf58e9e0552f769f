"""`backup` and `restore`: the archive format, and the transfer of a state to other shards."""
