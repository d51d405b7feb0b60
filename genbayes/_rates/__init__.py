"""Ways of choosing the learning rate, one to a file."""
