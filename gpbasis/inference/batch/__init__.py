"""Fitting one model to each of many data sets."""
