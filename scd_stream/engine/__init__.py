"""The partitioner and the shard processor. They are independent of the backend."""
