"""Starts `accelerate launch` on each node, and supervises the run."""
