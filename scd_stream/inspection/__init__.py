"""Read-only commands: `status`, `check` and `explain`."""
