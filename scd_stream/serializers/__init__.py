"""Deserializes a message's bytes as JSON, Kafka Connect JSON or Avro."""
