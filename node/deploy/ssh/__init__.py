"""Runs whose daemons Covey starts over SSH."""
