"""A shard's joined tables: their histories, the index of the members that refer to them, and their fan-out."""
