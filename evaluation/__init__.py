"""Reads runs: summaries, comparisons, reports and predictions."""
