"""This node: its place in the job, its interfaces, GPUs and limits."""
