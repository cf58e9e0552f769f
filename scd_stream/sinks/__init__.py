"""Keeps a target table equal to the dimension. `base.Sink` is the interface, and each subpackage implements it."""
