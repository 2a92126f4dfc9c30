"""Draws in, tables out: summaries, checks, warnings, expression and new samples."""
