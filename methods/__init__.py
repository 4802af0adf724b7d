"""How updates are made and combined. To add a method or a part, add a file here: it is found by its name."""
