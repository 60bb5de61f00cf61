"""Imports the jobs of other fine-tuning tools. Each key goes through a table, and none is matched by its spelling."""
