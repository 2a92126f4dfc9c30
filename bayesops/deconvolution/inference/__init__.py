"""The pilot fits, and then the posterior."""
