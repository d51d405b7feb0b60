"""Draws from a `Target` under any row weights. This layer does not know what a loss is."""
