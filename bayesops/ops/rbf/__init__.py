"""Sums of Gaussian radial basis functions."""
