"""`batch.balance`: regroups the rows of a step into balanced micro-batches without padding, with the same result."""
