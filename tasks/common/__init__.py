"""What `base.py` and the tasks build on."""
