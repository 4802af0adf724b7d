"""Creating, commanding and watching a run."""
