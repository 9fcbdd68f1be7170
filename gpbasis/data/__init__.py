"""Observations, their noise, and the scales that defaults are taken from."""
