"""The engine that runs NumPyro's No-U-Turn Sampler."""
