"""A model in, draws out: the whitening, the compiled density, NUTS and Laplace."""
