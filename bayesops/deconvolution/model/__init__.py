"""A design in, a PyMC model out. The priors, the mean and the scale are each stated once."""
