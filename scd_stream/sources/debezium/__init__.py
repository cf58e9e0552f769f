"""`source.format = "debezium"`: change events in their envelope, or flattened."""
