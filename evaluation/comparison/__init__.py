"""Runs several methods and settings, and tabulates their scores."""
