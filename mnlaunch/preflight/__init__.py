"""Proves that the nodes of a job can train together, or names the fault, the node and the fix."""
