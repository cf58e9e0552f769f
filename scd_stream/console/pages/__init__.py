"""The console's pages. Each module builds the context of its templates."""
