"""The mixture likelihood for counts."""
