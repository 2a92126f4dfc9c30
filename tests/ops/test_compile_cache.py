"""Runs that start together share one compile cache."""

import os
import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import sys
import numpy as np, pytensor, pytensor.tensor as pt
import bayesops as bo
from bayesops.ops.lrn import cpu

x = pt.tensor3(dtype=sys.argv[1])
function = pytensor.function([x], bo.ops.local_response_norm(x, 1, alpha=3.0, beta=0.5))
print(function(np.ones((1, 1, 1), x.dtype)).item(), len(cpu.value.stats.cache_misses))
"""


def test_runs_at_once_leave_a_cache_that_later_ones_load(tmp_path):
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path / "numba"),
        "PYTENSOR_FLAGS": f"base_compiledir={tmp_path / 'pytensor'}",
    }

    def together(*dtypes):
        commands = ([sys.executable, "-c", SCRIPT, dtype] for dtype in dtypes)
        runs = [subprocess.Popen(c, env=environment, stdout=subprocess.PIPE) for c in commands]
        return np.array([run.communicate()[0].split() for run in runs], float).T

    values, compiled = together("float64", "float64", "float32")
    np.testing.assert_allclose(values, 0.5, rtol=1e-6)
    assert compiled.sum() >= 2
    values, compiled = together("float64", "float32")
    np.testing.assert_allclose(values, 0.5, rtol=1e-6)
    assert not compiled.any()
