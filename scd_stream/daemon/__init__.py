"""The long-running processes: workers, their supervisor, health endpoints, metrics and logs."""
