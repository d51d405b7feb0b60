"""Bayesian inference when the likelihood is wrong, missing or has no normaliser."""
