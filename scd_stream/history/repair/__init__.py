"""Inserts a late observation into a member's log, and folds the affected range again."""
