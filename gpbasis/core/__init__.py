"""Precision, parameters and linear algebra: the layer that knows nothing about models."""
