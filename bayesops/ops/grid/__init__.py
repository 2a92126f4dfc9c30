"""Sampling grids, and interpolation at their points."""
