"""Proper scoring rules: `rule(q, obs)` gives one value per observation, and lower is better."""

from genbayes._scoring.rules.continuous import Hyvarinen, LogCosh
from genbayes._scoring.rules.normalized import Log

__all__ = ["Hyvarinen", "Log", "LogCosh"]
