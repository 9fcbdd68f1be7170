"""Linear operators, and the places at which they measure a function."""
