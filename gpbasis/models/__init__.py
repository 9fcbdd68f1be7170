"""Priors over functions, and the one posterior that all of them return."""
