"""From a NumPyro model to a `Target`. The only layer that uses NumPyro's handlers."""
