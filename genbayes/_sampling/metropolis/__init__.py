"""Metropolis with independent proposals, for posteriors that are nearly normal."""
