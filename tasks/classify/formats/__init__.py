"""The formats of users' data. Each has a reader that gives a `Pool`, which `sources.py` chooses by the path."""
