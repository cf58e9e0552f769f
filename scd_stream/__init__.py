"""Slowly changing dimensions from change events."""
