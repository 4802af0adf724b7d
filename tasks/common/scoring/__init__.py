"""Scores and predictions, from a model's outputs."""
