"""How updates are made and combined."""
