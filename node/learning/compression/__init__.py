"""Sends a model in fewer bytes."""
