"""Where shards run and state is kept: on Kafka, or embedded in one process."""
