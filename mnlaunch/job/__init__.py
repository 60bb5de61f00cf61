"""The job file, and the Layout derived from it."""
