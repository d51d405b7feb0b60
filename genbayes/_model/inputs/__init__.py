"""A user's data, copied into the forms that a model receives."""
