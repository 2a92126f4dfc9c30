"""`compact_bilinear_pooling` and its Ops."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops._wording import whole_number
from bayesops.ops.bilinear import cpu, gpu
from bayesops.ops.fourier.transforms import Pair, real_signal, rfft
from bayesops.ops.framework.base import as_floats
from bayesops.ops.framework.checks import checked
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.layout import fold, lengths, ramp, unfold
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes

_PRIME = 2**31 - 1  # the product of two residues still fits int64


def compact_bilinear_pooling(
    x1: TensorLike,
    x2: TensorLike,
    output_dim: int,
    *,
    h1: TensorLike | None = None,
    s1: TensorLike | None = None,
    h2: TensorLike | None = None,
    s2: TensorLike | None = None,
    random_seed: int | np.random.Generator | None = 0,
    sum_pool: bool = False,
    device: str | None = None,
) -> TensorVariable:
    """A count sketch of the outer product of two feature maps.

    At each pixel, ``out[(h1[i] + h2[j]) % output_dim] += s1[i] * s2[j] * x1[i] * x2[j]``.

    Parameters
    ----------
    x1 : (B, H, W, d1)
    x2 : (B, H, W, d2)
    output_dim : int
    h1, h2 : (d1,) and (d2,), optional
        Each feature's bucket, an integer from 0 to ``output_dim - 1``.
    s1, s2 : (d1,) and (d2,), optional
        Each feature's sign, -1 or 1.
    random_seed : int or numpy.random.Generator
        Fixes the buckets and signs that are not given, once, when the graph is built.
    sum_pool : bool
        Whether to sum over H and W.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Returns
    -------
    (B, H, W, output_dim), or (B, output_dim) with `sum_pool`.

    References
    ----------
    Gao, Beijbom, Zhang and Darrell (2016), after the tensor sketch of Pham and Pagh (2013).

    Examples
    --------
    These buckets give each of the four products its own place:

    >>> import bayesops as bo
    >>> x1, x2 = [[[[1.0, 2.0]]]], [[[[10.0, 100.0]]]]
    >>> sketch = {"h1": [0, 1], "h2": [0, 2], "s1": [1, 1], "s2": [1, -1]}
    >>> bo.ops.compact_bilinear_pooling(x1, x2, 4, sum_pool=True, **sketch).eval()
    array([[  10.,   20., -100., -200.]])
    """
    x1, x2 = as_floats(x1, x2)
    size = whole_number("output_dim", output_dim)
    x1 = checked(x1=(x1, ("B", "H", "W", "d1")), x2=(x2, ("B", "H", "W", "d2")))
    kept = 1 if sum_pool else 3
    coefficients = np.random.default_rng(random_seed).integers(_PRIME, size=(2, 2, 4))

    features, sketches = [], []
    for side, x, h, s, (for_h, for_s) in zip(
        "12", (x1, x2), (h1, h2), (s1, s2), coefficients, strict=True
    ):
        count = lengths(x)[3]
        h = _buckets(f"h{side}", _hashed(for_h, count) % size if h is None else h, size)
        s = _signs(f"s{side}", _hashed(for_s, count) % 2 * 2 - 1 if s is None else s)
        layouts = {f"x{side}": (x, ("B", "H", "W", "d")), f"h{side}": (h, ("d",))}
        x = checked(**layouts, **{f"s{side}": (s, ("d",))})
        if s.dtype.startswith("float"):  # outside the op, these signs get a gradient
            x, s = x * s.astype(x.dtype), pt.ones_like(h)
        features.append(fold(x, kept, 3 - kept, 1))
        sketches += [h, s.astype("int64")]
    op = CompactBilinear(device=resolve_device(device), output_dim=size)
    return unfold(op(*features, *sketches), x1, kept, 1)


def _hashed(coefficients: np.ndarray, count: int | TensorVariable) -> TensorLike:
    """A random cubic modulo a prime, at 0 to count - 1.

    Any four of its values are independent, which is all that a count sketch needs, and unlike
    a random array it needs no static `count`.
    """
    index = np.arange(count) if isinstance(count, int) else ramp(count, "int64")
    values = 0 * index
    for coefficient in coefficients:
        values = (values * index + coefficient) % _PRIME
    return values


def _known(value: TensorLike) -> np.ndarray | None:
    if isinstance(value, Constant):
        return value.data
    return None if isinstance(value, Variable) else np.asarray(value)


def _buckets(name: str, value: TensorLike, size: int) -> TensorVariable:
    known = _known(value)
    if known is None:
        valid = "int" in value.dtype
    else:
        valid = bool(np.all((known >= 0) & (known < size) & (known == np.floor(known))))
    if not valid:
        raise ValueError(f"{name} must hold integers from 0 to output_dim - 1 = {size - 1}.")
    return value.astype("int64") if known is None else pt.constant(known.astype("int64"))


def _signs(name: str, value: TensorLike) -> TensorVariable:
    known = _known(value)
    if known is None:
        return value
    if not np.all(np.abs(known) == 1):
        raise ValueError(f"{name} must hold only -1 and 1.")
    return pt.constant(known.astype("int64"))


class CompactBilinear(DifferentiableOp):
    """Sums the sketches over P. Buckets and signs are int64."""

    __props__ = ("device", "output_dim")
    output_dim: int
    differentiable_inputs = 2

    def input_axes(self) -> dict[str, Axes]:
        return {
            "x1": ("B", "P", "d1"),
            "x2": ("B", "P", "d2"),
            "h1": ("d1",),
            "s1": ("d1",),
            "h2": ("d2",),
            "s2": ("d2",),
        }

    def output_axes(self) -> list[Axes]:
        return [("B", self.output_dim)]

    def independent_axes(self) -> Axes:
        return ("B",)

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x1, x2, h1, s1, h2, s2 = inputs

        def spectrum(x: TensorVariable, h: TensorVariable, s: TensorVariable) -> Pair:
            # JAX cannot raise on a value, and would skip a bucket that is out of range.
            signs = pt.switch((h >= 0) & (h < self.output_dim), s, np.nan).astype(x.dtype)
            empty = pt.zeros([*lengths(x)[:2], self.output_dim], x.dtype)
            return rfft(empty[:, :, h % self.output_dim].inc(x * signs), device=self.device)

        (a, b), (c, d) = spectrum(x1, h1, s1), spectrum(x2, h2, s2)
        re, im = (a * c - b * d).sum(axis=1), (a * d + b * c).sum(axis=1)
        return [real_signal(re, im, self.output_dim, (1,), "backward", self.device)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.value, (self.output_dim,)

    def gpu_launches(self) -> Launches:
        return gpu.launches(self.output_dim)

    def gradient_type(self) -> type[GradientOp]:
        return CompactBilinearGradient


class CompactBilinearGradient(GradientOp):
    __props__ = ("device", "output_dim", "wanted")
    output_dim: int
    forward_type = CompactBilinear

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.gradient, self.wanted

    def gpu_launches(self) -> Launches:
        return gpu.launches(self.output_dim)
