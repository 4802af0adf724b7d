"""What is learned: data, models, losses and scores."""
