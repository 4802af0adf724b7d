"""A model's shared, private and frozen tensors."""
