"""Launch every kernel on a small case, and print the names of those launched.

python -m tests.gpu.exercise DEVICE [FILE]: with a file, launch only its kernel `planted`.
"""

import sys
from pathlib import Path

import numpy as np

from bayesops._gpu import fft, linalg
from bayesops._gpu.device import GROUP, Matrices, Product
from bayesops._gpu.registry import get_runtime
from bayesops.ops.convolution.gpu import _by_fft


def planted(gpu, path):
    def launch(gpu):
        out = linalg.zeros(gpu, (GROUP,), np.float64)
        gpu.kernels(path, out.dtype).planted(2, out)
        return [out]

    gpu.call(launch, [])


def primitives(gpu):
    """The routes that only long sums and awkward lengths take."""

    def launch(gpu, long, signal):
        out, column = gpu.empty((1, 1), long.dtype), Matrices(long, 1)
        linalg.multiply(gpu, Product(column.T, column, Matrices(out, 1), 1, 1, 300))
        spectra = fft.transform_axis(gpu, "real_forward", 67, [signal], 1)
        return [out, linalg.total(gpu, long, long.dtype), *spectra]

    gpu.call(launch, [np.ones(4100), np.ones((1, 67, 3))])


def long_convolution(gpu):
    """Its route, on a short signal. The zeros give results that are summed again directly."""

    def launch(gpu, signal, taps):
        return [_by_fft(gpu, signal, taps, (0, 0, -2), (1, 1, 10))]

    signal = np.repeat([0.0, 1.0], 4).reshape(1, 1, 1, 1, 1, 8)
    gpu.call(launch, [signal, np.ones((1, 1, 1, 1, 1, 3))])


def ops(device):
    """Compiling a graph runs each of its ops on the small case of its first-use check."""
    import pytensor
    from pytensor.compile.mode import Mode

    import bayesops as bo
    from bayesops.ops.field.op import Synthesis
    from bayesops.sgmcmc.resident.op import TakeRows
    from tests.mixture.reference import problem
    from tests.ops.cases import TYPICAL
    from tests.ops.driver import PYTHON, check_case, variable

    for case in TYPICAL:
        check_case(case, PYTHON, device=device)
    TakeRows(device=device, ndim=2, dtype="float64").check_device(("float64", "float64"))
    for layout, normalize in (
        ({"basis": 3, "offset": 1, "dispersion": 1}, True),
        ({"offset": 3, "profiles": True, "mask": True}, True),
        ({"dispersion": 2}, False),
    ):
        data = problem(2, 2, 5, rank=2, **layout)
        free = {name: variable(name, data[name]) for name in data if name not in ("counts", "mask")}
        logp = bo.ops.mixture_logp(**data | free, normalize=normalize, device=device).sum()
        gradients = pytensor.grad(logp, [*free.values()])
        pytensor.function([*free.values()], gradients, mode=PYTHON)(*map(data.get, free))
    amplitudes = variable("amplitudes", np.ones((2, 2, 3)))
    field = Synthesis(device=device, torus=(2, 3, 4), grid=(2, 2, 3))(
        amplitudes, np.ones((2, 3, 4))
    )
    pytensor.grad((field**2).sum(), amplitudes).eval({amplitudes: np.ones((2, 2, 3))}, mode=PYTHON)
    x = variable("x", np.ones((2, 6)))
    re, im = bo.ops.rfft(x, device=device)
    chain = bo.ops.irfft(re * np.arange(4.0), -im, s=8, device=device)
    pytensor.function([x], chain, mode=Mode("py", "fast_run"))(np.ones((2, 6)))


def fused_model(device):
    """Every kind of step: columns, gathers, lookups, and a check of the parameters."""
    import bayesops as bo
    from tests.fuse.helpers import density, start_of
    from tests.fuse.models import regression, simulate

    fused = bo.fuse(regression("negative binomial", data=simulate(500)), device=device)
    density(fused)(start_of(fused))


if __name__ == "__main__":
    runtime = get_runtime(sys.argv[1])
    print(runtime.device.description)
    if sys.argv[2:]:
        planted(runtime, Path(sys.argv[2]))
    else:
        primitives(runtime)
        long_convolution(runtime)
        ops(runtime.name)
        fused_model(runtime.name)
    for source, kernels in runtime._kernels.items():
        print(*(f"{source.path.parent.name}:{name}" for name in vars(kernels)))
