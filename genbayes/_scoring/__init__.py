"""Losses, scoring rules, unnormalised densities and decisions: pure JAX, with no models."""
