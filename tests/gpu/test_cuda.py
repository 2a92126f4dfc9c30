"""The real PyCUDA, NVRTC and nvmath on the stand-in driver, in processes of their own."""

import os
import re

import pytest

from tests.gpu import standin
from tests.gpu.tools import POCL, ROOT, TOOLS, need, run_python, succeeded


@pytest.fixture(scope="module")
def environment_with(tmp_path_factory):
    need("stand-in driver", "pyopencl", "cuda", "nvidia", "nvmath")
    cache = tmp_path_factory.mktemp("cache")

    def build(libraries):
        folder = tmp_path_factory.mktemp("standin")
        standin.build(folder, TOOLS / "pycuda" / "pycuda", libraries)
        # conda-forge's PyCUDA needs a newer C++ library than the system's, which NumPy would load.
        (folder / "libstdc++.so.6").symlink_to(TOOLS / "conda/lib/libstdc++.so.6")
        return POCL | {
            "LD_LIBRARY_PATH": str(folder),
            "PYTHONPATH": os.pathsep.join(map(str, (TOOLS / "pycuda", ROOT))),
            "BAYESOPS_CACHE_DIR": str(cache),
            "BAYESOPS_TEST_DEVICE": "cuda",
        }

    return build


def test_the_device_tests_pass_through_pycuda(environment_with):
    names = ("primitives", "ops", "mixture", "linkers", "sampling")
    files = [*(f"tests/gpu/test_{name}.py" for name in names), "tests/gpu/standin/checks.py"]
    # These exercise nothing of the adapter that the rest do not.
    repeats = (
        "reference_vectors",
        "gradient_alone",
        "only_reshapes",
        "second_derivatives",
        "spawn",
        "vectorising",
        "fill_a_card",
        "observed_counts",
        "device_error_stops",
        "errors_at_the_start",
    )
    process = run_python(
        *("-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *files),
        *("-k", f"not ({' or '.join(repeats)})"),
        environment=environment_with(libraries=True),
        timeout=1200,
    )
    summary = succeeded(process).splitlines()[-1]
    assert re.search(r"\d+ passed", summary)
    assert "skipped" not in summary
    assert "PyCUDA" not in process.stderr  # where it reports leaks and failed clean-ups


WITHOUT_LIBRARIES = """
import numpy as np
from bayesops._gpu import fft
from bayesops._gpu.registry import get_runtime
gpu = get_runtime("cuda:0")
transform = lambda gpu, x: fft.transform_axis(gpu, "real_forward", 4, [x], 0)
spectrum, _ = gpu.call(transform, [np.ones(4)])
print(gpu.device.matmul_library, gpu.device.fft_library, spectrum.round(9) + 0)
"""


def test_the_large_libraries_are_optional(environment_with):
    # Any real ones on this machine must not be found either.
    hidden = "import sys; sys.modules['nvmath'] = None"
    environment = environment_with(libraries=False)
    printed = succeeded(run_python("-c", hidden + WITHOUT_LIBRARIES, environment=environment))
    assert printed.strip() == "None None [4. 0. 0.]"


def test_a_driver_without_a_card_says_so(environment_with):
    environment = environment_with(libraries=False) | {"CUDA_VISIBLE_DEVICES": ""}
    message = run_python("-c", WITHOUT_LIBRARIES, environment=environment).stderr
    assert "no CUDA-capable device is detected). Check `nvidia-smi`" in message
