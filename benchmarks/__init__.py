"""scd-stream beside its peers, on the same input and cores: `python -m benchmarks --help`."""
