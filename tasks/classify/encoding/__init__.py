"""How all sites turn their columns and labels into the same numbers."""
