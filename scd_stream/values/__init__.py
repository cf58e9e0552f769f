"""The canonical form of each column type."""
