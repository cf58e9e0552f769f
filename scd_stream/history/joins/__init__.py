"""Folds a member's observations together with the rows of the joined tables, as they were at each time."""
