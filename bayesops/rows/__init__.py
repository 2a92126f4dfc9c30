"""Prove from a graph that its rows are independent, and rewrite it for a batch of them."""

from bayesops.rows.roles import NotRowwiseError
from bayesops.rows.selector import Column, RowSelector

__all__ = ["Column", "NotRowwiseError", "RowSelector"]
