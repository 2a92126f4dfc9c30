"""The log-density of a Gaussian mixture."""
