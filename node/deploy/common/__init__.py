"""What several ways to deploy share."""
