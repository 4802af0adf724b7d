"""Joins parts into a round, and holds what the parts of one kind share."""
