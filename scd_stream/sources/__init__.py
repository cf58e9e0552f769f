"""Reads messages, files and queries as observations, in four steps: deserialize, parse, transform and map."""
