import os

import benchmarks.harness  # noqa: F401  # before NumPy, JAX and PyTorch

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the card
