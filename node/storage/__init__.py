"""The run folder: checkpoints, events, keys and the roster, and the migrations of their formats."""
