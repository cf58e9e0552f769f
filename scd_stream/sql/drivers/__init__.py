"""One module for each engine, imported only for a URL of that engine. Each defines a class `Driver`."""
