"""The settings of a run: their schema, and reading and writing them."""
