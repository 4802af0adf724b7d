"""The audit of what a run's uploads give away."""
