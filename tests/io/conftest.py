import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def put(tmp_path):
    """Write text or bytes to a scratch file and give its path."""

    def write(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def cohort():
    """Counts of 300 genes in 7 samples, with a realistic range and unequal depths."""
    rng = np.random.default_rng(0)
    values = rng.poisson(rng.lognormal(4, 2, (300, 1)) * rng.uniform(0.5, 2, 7))
    return pd.DataFrame(values, [f"g{at}" for at in range(300)], [f"s{at}" for at in range(7)])
