"""Makes a task's batches, and runs a model on them."""
