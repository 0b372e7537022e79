"""The only record of the node's state: one SQLite file. All SQL is in this package."""
