"""The Kafka backend: topics, transactions and the changelog."""
