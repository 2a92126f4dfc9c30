"""A Gaussian process on a regular grid.

terms.py splits the kernel, and components.py gives each part a construction that is exact at any
value of its parameters. embedding.py and torus.py are the circulant embedding, for the other cases.
"""
