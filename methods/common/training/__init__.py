"""The one training loop, and what it offers to a task's own."""
