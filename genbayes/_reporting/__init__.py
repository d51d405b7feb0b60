"""A fit as text, figures, an HTML report, ArviZ's groups and a file."""
