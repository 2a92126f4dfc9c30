"""The benchmark's walk through the SASS, on kernels whose work is known."""

import numpy as np
import pytest

from benchmarks.gpu_step.launches import paper_runtime
from benchmarks.gpu_step.walk import count
from tests.gpu.tools import NVDISASM, need

pytestmark = pytest.mark.slow

GROUPS, LENGTH = 3, 1000


@pytest.fixture
def counts_of(tmp_path, monkeypatch):
    need("SASS", "cuda", "nvidia", installed=NVDISASM)
    monkeypatch.setenv("BAYESOPS_CACHE_DIR", str(tmp_path))

    def launch(body):
        path, gpu = tmp_path / "kernel.cu", paper_runtime()
        path.write_text(f"KERNEL f(GLOBAL real* x, GLOBAL real* y, i64 n, i64 m) {{ {body} }}")
        x, y = (gpu.empty((LENGTH,), np.float64) for _ in range(2))
        gpu.kernels(path, x.dtype).f(GROUPS, x, y, LENGTH, 7)
        return count(*gpu.device.launches)

    return launch


def test_loops_on_the_arguments_are_counted_exactly(counts_of):
    instructions, nbytes = counts_of(
        "FOR_EACH(i, n) { real a = x[i]; for (int k = 0; k < m; k++) a *= a; y[i / m] = a; }"
    )
    threads = 1024  # in whole warps
    assert [instructions[name] for name in ("LDG", "STG", "DMUL")] == [threads] * 2 + [7 * threads]
    assert nbytes == 8 * (LENGTH + 143)


def test_a_branch_on_data_counts_both_sides(counts_of):
    instructions, _ = counts_of(
        "FOR_EACH(i, n) if (x[i] > 0) { for (int k = 0; k < m; k++) y[k * 99] += x[i]; }"
        " else x[i] = 1;"
    )
    assert instructions["STG"] == 8 * 1024


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("FOR_EACH(i, n) y[i + 1] = x[i];", "outside its arrays"),
        ("FOR_EACH(i, n) while (x[i] > 1) x[i] *= y[i];", "depends on data"),
    ],
)
def test_what_cannot_be_counted_is_refused(counts_of, body, message):
    with pytest.raises(ValueError, match=message):
        counts_of(body)
