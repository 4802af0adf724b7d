"""The published data sets that Covey knows by name."""
