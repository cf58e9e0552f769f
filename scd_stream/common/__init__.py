"""Utilities that know nothing of dimensions."""
