"""Proper scoring rules."""

from genbayes._scoring.rules.base import Rule

__all__ = ["Rule"]
