"""Context parallelism: the ranks of a CP group each compute some of the tokens of one micro-batch."""
