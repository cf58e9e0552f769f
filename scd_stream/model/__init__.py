"""The structs that are stored or sent between processes."""
