"""The `init` command: infers a config from a sample, and validates the sample against it."""
