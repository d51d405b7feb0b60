"""Unnormalised models with fast conditionals and simulators."""
