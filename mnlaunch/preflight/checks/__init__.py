"""Pure functions from gathered facts to findings."""
