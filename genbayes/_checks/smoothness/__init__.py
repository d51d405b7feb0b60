"""The check for cuts and kinks, where a rule that reads derivatives is not proper."""
