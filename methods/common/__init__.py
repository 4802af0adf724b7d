"""What `base.py` and the methods build on: the site, tensors and the training loop."""
