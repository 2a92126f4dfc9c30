"""A model in, draws out: the pilot fit, the whitening, and the three methods."""
