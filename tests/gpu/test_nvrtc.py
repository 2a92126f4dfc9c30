"""Every kernel compiles for NVIDIA's cards, and compiled code is kept."""

import re
import sys
from contextlib import nullcontext
from functools import cache

import pytest

import bayesops as bo
from bayesops._gpu import nvrtc
from bayesops._gpu.device import DeviceError
from bayesops._gpu.source import Source
from bayesops.ops.rowwise import gpu as rowwise
from bayesops.ops.rowwise.op import listing_of
from benchmarks.gpu_step.sass import disassemble
from tests.fuse.helpers import kernels_in
from tests.fuse.models import regression
from tests.gpu.tools import CUDA_12, NVDISASM, ROOT, need, run_python, succeeded, with_cuda_12

pytestmark = pytest.mark.slow

PACKAGE = ROOT / "bayesops"
MACROS = {
    "_gpu/linalg.cu": [{"TILE": 32}],
    "ops/mixture/kernels/likelihood.cu": [{"NOISE": n} for n in range(3)],
    "ops/mixture/kernels/log_space.cu": [{"NOISE": n} for n in range(3)],
    "ops/rbf/kernel.cu": [{"POINTS": 4}],
    "ops/grid/kernel.cu": [
        {"DIMS": dims, "TAPS": taps} for dims, taps in [(2, 1), (2, 2), (2, 4), (3, 1), (3, 2)]
    ],
}
SOURCES = [
    Source(path, real, tuple(macros.items()))
    for path in sorted(PACKAGE.rglob("*.cu"))
    for macros in MACROS.get(path.relative_to(PACKAGE).as_posix(), [{}])
    for real in ("float32", "float64")
    if path != rowwise.SOURCE  # it needs a model's formula
]
TINY = 'extern "C" __global__ void one(int* x) { *x = 1; }'


@pytest.fixture(autouse=True)
def _nvrtc():
    need("NVRTC", "cuda", "nvidia", installed=False)


def extra(*values):
    return [pytest.param(value, marks=pytest.mark.extra) for value in values]


def name_of(source):
    macros = (f"{name}={value}" for name, value in source.macros)
    return "-".join([source.path.parent.name, source.path.stem, source.real, *macros])


@cache
def compiled(source, architecture):
    # NVRTC's own cache would answer without the assembler's report.
    return nvrtc.compile_cubin(source.text(), architecture, ["--ptxas-options=-v", "--no-cache"])


@cache
def generated(likelihood):
    (op,) = kernels_in(bo.fuse(regression(likelihood)))
    widths = tuple(axes[1] for axes in list(op.input_axes().values())[2:])
    macros = rowwise.macros_of(listing_of(op.steps, True), widths)
    return Source(rowwise.SOURCE, "float64", tuple(macros.items()))


ARCHITECTURES = [90, *extra(75, 80, 86, 89, 100, 120)]
LIKELIHOODS = ("negative binomial", "ordered logistic", "censored normal", "beta")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("source", SOURCES, ids=name_of)
def test_compiles_without_warnings_or_spills(source, architecture):
    cubin, log = compiled(source, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert not re.search("warning(?!: Architectures prior)", log)  # CUDA 12 deprecates old cards
    kernels = re.findall(r"^KERNEL (\w+)", source.path.read_text(), re.MULTILINE)
    for kernel in kernels:
        report = re.search(
            rf"properties for {kernel}\n.* (\d+) bytes spill stores, (\d+) bytes", log
        )
        assert report.groups() == ("0", "0"), kernel
        assert source.parameters(kernel)
    assert len(kernels) == log.count("Compiling entry function")


UNDER_CUDA_12 = """
import sys
from tests.gpu.test_nvrtc import LIKELIHOODS, SOURCES, generated, nvrtc
from tests.gpu.test_nvrtc import test_compiles_without_warnings_or_spills
assert nvrtc._call("nvrtcVersion")[0] == 12
for source in (*SOURCES, *map(generated, LIKELIHOODS)):
    test_compiles_without_warnings_or_spills(source, int(sys.argv[1]))
"""


@pytest.mark.parametrize("architecture", extra(60, 70, 90))
def test_they_do_so_under_cuda_12(architecture):
    need("CUDA 12", installed=CUDA_12)
    succeeded(run_python("-c", UNDER_CUDA_12, architecture, environment=with_cuda_12({})))


@pytest.mark.parametrize(
    "source",
    # What float32 cannot hold goes to log_space.cu.
    [s for s in SOURCES if s.real == "float32" and s.path.name != "log_space.cu"],
    ids=name_of,
)
def test_float32_only_adds_in_float64(source):
    need("SASS", installed=NVDISASM)
    instructions, _ = disassemble(compiled(source, 90)[0])
    names = {instruction.name for instruction in instructions}
    assert "EXIT" in names
    assert not names & {"DMUL", "DFMA", "DSETP", "DMNMX"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("likelihood", [LIKELIHOODS[0], *extra(*LIKELIHOODS[1:])])
def test_a_generated_kernel_compiles(likelihood, architecture):
    test_compiles_without_warnings_or_spills(generated(likelihood), architecture)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    calls, original = [], nvrtc.compile_cubin
    monkeypatch.setenv("BAYESOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *a: calls.append(a) or original(*a))
    return calls


def test_the_cache_is_by_source_and_architecture(compilations):
    requests = [(TINY, 80), (TINY, 90), (TINY.replace("1", "2"), 90)]
    cubins = [nvrtc.cached_cubin(*request) for request in requests * 2]
    assert compilations == requests
    assert cubins[:3] == cubins[3:]
    assert len(set(cubins)) == 3


def test_a_damaged_cache_is_rebuilt(compilations, tmp_path):
    cubin = nvrtc.cached_cubin(TINY, 90)
    [path] = tmp_path.rglob("*.cubin")
    path.write_bytes(path.read_bytes()[:1000])
    assert nvrtc.cached_cubin(TINY, 90) == nvrtc.cached_cubin(TINY, 90) == cubin
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(compilations, tmp_path, caplog):
    cubin = nvrtc.cached_cubin(TINY, 90)
    [path] = tmp_path.rglob("*.cubin")
    path.unlink()
    path.mkdir()
    assert nvrtc.cached_cubin(TINY, 90) == cubin
    assert "cannot be kept" in caplog.text


def test_errors_name_their_cause():
    with pytest.raises(DeviceError, match='"missing" is undefined'):
        nvrtc.compile_cubin(TINY.replace("1", "missing"), 90)


@pytest.mark.parametrize(
    ("release", "architecture", "driver", "message"),
    [
        (13, 90, 13000, None),
        (13, 90, 14010, None),
        (12, 70, 12020, None),
        (12, 70, 13000, None),
        (13, 90, 12080, r"driver is for CUDA 12\.8.*NVRTC 13\.5.*uninstall.*\[cuda12\]"),
        (13, 70, 13000, r"this card is sm_70.*uninstall.*\[cuda12\]"),
        (12, 130, 13000, r"this card is sm_130.*\[cuda\]"),
        (12, 130, 12090, "Upgrade the package nvidia-cuda-nvrtc-cu12"),
        (12, 52, 12020, "needs sm_60 or later"),
        (12, 80, 11080, r"CUDA 11\.8.*Update the driver"),
    ],
)
def test_a_mismatch_names_its_remedy(monkeypatch, release, architecture, driver, message):
    supported = [52, 60, 70] * (release == 12) + [75, 80, 90, 120]
    answers = {"nvrtcVersion": [release, 5], "nvrtcGetSupportedArchs": [supported]}
    monkeypatch.setattr(nvrtc, "_call", lambda function, hint=None: answers[function])
    with pytest.raises(DeviceError, match=message) if message else nullcontext():
        nvrtc.require_support(architecture, driver)


@pytest.mark.parametrize(("driver", "extra"), [(12040, "cuda12"), (13000, "cuda")])
def test_a_missing_nvrtc_names_the_extra_for_the_driver(monkeypatch, driver, extra):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(DeviceError, match=f'Install the "{extra}" extra'):
        nvrtc.require_support(90, driver)
