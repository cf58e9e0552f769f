"""SQL connections, dialects and drivers, shared by sources and sinks."""
