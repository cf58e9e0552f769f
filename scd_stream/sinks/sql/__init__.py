"""A target table in a SQL database."""
