"""Schema versions of a dimension, and the differences between them."""
