"""What the methods share: weights, the training loop, and the joining of parts."""
