"""The real PyCUDA, NVRTC and nvmath on the stand-in driver, in processes of their own."""

import functools
import re

import pytest

from tests.gpu.tools import CUDA_12, need, run_python, standin_environment, succeeded, with_cuda_12

pytestmark = [pytest.mark.slow, pytest.mark.starts_first]


@pytest.fixture(scope="module")
def environment_with(tmp_path_factory):
    need("stand-in driver", "pyopencl", "cuda", "nvidia", "nvmath")
    cache = tmp_path_factory.mktemp("cache")

    @functools.cache
    def build(libraries):
        return standin_environment(tmp_path_factory.mktemp("standin"), cache, libraries)

    return build


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(("test_primitives", "test_ops", "test_chains", "standin/checks"), id="ops"),
        pytest.param(("test_fuse",), id="fuse", marks=pytest.mark.extra),
        pytest.param(
            ("test_mixture", "test_linkers", "test_sampling"), id="models", marks=pytest.mark.extra
        ),
    ],
)
def test_the_device_tests_pass_through_pycuda(environment_with, names):
    files = [f"tests/gpu/{name}.py" for name in names]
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
        "any_path",
        "bad_sample",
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


ONE_OP = """
import numpy as np
import bayesops as bo
from tests.gpu.standin.driver import Card
x = bo.ops.local_response_norm(np.ones((1, 2)), 1, 0, 1, 0.5, device="cuda")
print(x.eval(mode="FAST_COMPILE"), Card.calls["graphs"])
"""


def test_a_setting_selects_plain_launches(environment_with):
    environment = environment_with(libraries=False) | {"BAYESOPS_CUDA_GRAPHS": "0"}
    assert succeeded(run_python("-c", ONE_OP, environment=environment)).strip() == "[[2. 2.]] 0"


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


ON_AN_OLDER_DRIVER = """
from tests.gpu.standin.driver import Card
Card.driver_version = 12040
"""


def test_a_driver_for_cuda_12_needs_its_extra_and_works_with_it(environment_with):
    need("CUDA 12", installed=CUDA_12)
    script, environment = ON_AN_OLDER_DRIVER + WITHOUT_LIBRARIES, environment_with(libraries=False)
    message = run_python("-c", script, environment=environment).stderr
    assert re.search(r"in get_runtime.*driver is for CUDA 12\.4.*\[cuda12\]", message, re.DOTALL)
    printed = succeeded(run_python("-c", script, environment=with_cuda_12(environment)))
    assert printed.endswith("[4. 0. 0.]\n")


def test_a_driver_without_a_card_says_so(environment_with):
    environment = environment_with(libraries=False) | {"CUDA_VISIBLE_DEVICES": ""}
    message = run_python("-c", WITHOUT_LIBRARIES, environment=environment).stderr
    assert "no CUDA-capable device is detected). Check `nvidia-smi`" in message
