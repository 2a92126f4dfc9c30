"""Compact bilinear pooling."""
