"""Finds the first cause in the logs of a failed run."""
