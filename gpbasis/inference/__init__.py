"""Learning a model's parameters from data."""
