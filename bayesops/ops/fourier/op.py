"""The Ops that transform the middle axis of an (A, n, B) array.

Each is linear, so its derivatives of every order are itself and its adjoint.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable

from bayesops._cpu.jit import Kernel
from bayesops.ops.fourier import cpu, gpu
from bayesops.ops.fourier.arguments import Length
from bayesops.ops.framework.base import FusedOp, connected
from bayesops.ops.framework.layout import length_carrier, lengths
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.shapes import Axes

if TYPE_CHECKING:
    import jax

type _Variables = Sequence[Variable]
type _JaxFunction = Callable[..., Sequence[jax.Array]]


def _or_zeros(changes: _Variables, values: _Variables) -> list[Variable]:
    return [
        change.astype(value.dtype) if connected(change) else value.zeros_like()
        for change, value in zip(changes, values, strict=True)
    ]


def _bin_weights(n: int, interior: float) -> np.ndarray:
    """A column with `interior` for each bin whose mirror image is left out, and 1 elsewhere."""
    weights = np.ones((n // 2 + 1, 1))
    weights[1 : (n + 1) // 2] = interior
    return weights


class ComplexFft(FusedOp):
    """The sum with exp(-2 pi i j k / n), or its conjugate if `inverse`, times n^-exponent."""

    __props__ = ("device", "inverse", "exponent")
    inverse: bool
    exponent: float

    def input_axes(self) -> dict[str, Axes]:
        return {"re": ("A", "n", "B"), "im": ("A", "n", "B")}

    def output_axes(self) -> list[Axes]:
        return [("A", "n", "B")] * 2

    def independent_axes(self) -> Axes:
        return "A", "B"

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.complex_fft, (self.inverse, self.exponent)

    def gpu_launches(self) -> Launches:
        return Launches(gpu.complex_fft, example_lengths=gpu.EXAMPLE_LENGTHS)

    def jax_function(self, node: Apply) -> _JaxFunction:
        import jax.numpy as jnp

        def transform(re: "jax.Array", im: "jax.Array") -> Sequence["jax.Array"]:
            if re.size == 0:
                return re, im
            function, norm = (jnp.fft.ifft, "forward") if self.inverse else (jnp.fft.fft, None)
            out = function(re + 1j * im, axis=1, norm=norm) * re.shape[1] ** -self.exponent
            return out.real, out.imag

        return transform

    def pullback(
        self, inputs: _Variables, outputs: _Variables, cotangents: _Variables
    ) -> list[Variable]:
        return self.with_props(inverse=not self.inverse)(*_or_zeros(cotangents, inputs))

    def pushforward(
        self, inputs: _Variables, outputs: _Variables, tangents: _Variables
    ) -> list[Variable]:
        return self(*_or_zeros(tangents, inputs))


class RealFft(FusedOp):
    """Bins 0 to n // 2 of `ComplexFft`. If `doubled`, those with a mirror image count twice."""

    __props__ = ("device", "doubled", "exponent")
    doubled: bool
    exponent: float

    def input_axes(self) -> dict[str, Axes]:
        return {"x": ("A", "n", "B")}

    def output_axes(self) -> list[Axes]:
        return [("A", "bins", "B")] * 2

    def independent_axes(self) -> Axes:
        return "A", "B"

    def derived_lengths(self, lengths: dict[str, Length | None]) -> dict[str, Length | None]:
        return {"bins": None if lengths["n"] is None else lengths["n"] // 2 + 1}

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.real_fft, (self.doubled, self.exponent)

    def gpu_launches(self) -> Launches:
        return Launches(gpu.real_fft, example_lengths=gpu.EXAMPLE_LENGTHS)

    def jax_function(self, node: Apply) -> _JaxFunction:
        import jax.numpy as jnp

        def transform(x: "jax.Array") -> Sequence["jax.Array"]:
            before, n, after = x.shape
            if x.size == 0:
                return [jnp.zeros((before, n // 2 + 1, after), x.dtype)] * 2
            scale = _bin_weights(n, 2.0 if self.doubled else 1.0) * n**-self.exponent
            out = jnp.fft.rfft(x, axis=1) * scale.astype(x.dtype)
            return out.real, out.imag

        return transform

    def pullback(
        self, inputs: _Variables, outputs: _Variables, cotangents: _Variables
    ) -> list[Variable]:
        length = length_carrier(lengths(inputs[0])[1])
        return [InverseRealFft(**self._props_dict())(*_or_zeros(cotangents, outputs), length)]

    def pushforward(
        self, inputs: _Variables, outputs: _Variables, tangents: _Variables
    ) -> list[Variable]:
        return self(*_or_zeros(tangents, inputs))


class InverseRealFft(FusedOp):
    """The adjoint of `RealFft` with the same props; `doubled` makes it NumPy's `irfft`.

    The caller sees to it that there are n // 2 + 1 bins.
    """

    __props__ = ("device", "doubled", "exponent")
    doubled: bool
    exponent: float

    def input_axes(self) -> dict[str, Axes]:
        return {"re": ("A", "bins", "B"), "im": ("A", "bins", "B"), "length": ("n", 0)}

    def output_axes(self) -> list[Axes]:
        return [("A", "n", "B")]

    def independent_axes(self) -> Axes:
        return "A", "B"

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.inverse_real_fft, (self.doubled, self.exponent)

    def gpu_launches(self) -> Launches:
        return Launches(gpu.inverse_real_fft, example_lengths=gpu.EXAMPLE_LENGTHS)

    def jax_function(self, node: Apply) -> _JaxFunction:
        import jax.numpy as jnp

        def transform(
            re: "jax.Array", im: "jax.Array", length: "jax.Array"
        ) -> Sequence["jax.Array"]:
            n = length.shape[0]
            if n * re.size == 0:
                return [jnp.zeros((re.shape[0], n, re.shape[2]), re.dtype)]
            scale = _bin_weights(n, 1.0 if self.doubled else 0.5) * n**-self.exponent
            # Bins that are their own mirror image have no imaginary part.
            spectrum = re + 1j * jnp.where(_bin_weights(n, 0.0) == 0, im, 0)
            return [jnp.fft.irfft(spectrum * scale.astype(re.dtype), n, axis=1, norm="forward")]

        return transform

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [True], [False]]

    def pullback(
        self, inputs: _Variables, outputs: _Variables, cotangents: _Variables
    ) -> list[Variable]:
        adjoint = RealFft(**self._props_dict())
        return [*adjoint(*_or_zeros(cotangents, outputs)), disconnected_type()]

    def pushforward(
        self, inputs: _Variables, outputs: _Variables, tangents: _Variables
    ) -> list[Variable]:
        return [self(*_or_zeros(tangents[:2], inputs[:2]), inputs[2])]


class Resize(FusedOp):
    """Cut the axis, or pad it with zeros. It runs on the host, unless it is inside a chain."""

    __props__ = ("device",)
    follows_its_neighbours = True

    def input_axes(self) -> dict[str, Axes]:
        return {"x": ("A", "old", "B"), "length": ("n", 0)}

    def output_axes(self) -> list[Axes]:
        return [("A", "n", "B")]

    def independent_axes(self) -> Axes:
        return "A", "B"

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.resize, ()

    def gpu_launches(self) -> Launches:
        return Launches(gpu.resize, example_lengths=gpu.EXAMPLE_LENGTHS)

    def jax_function(self, node: Apply) -> _JaxFunction:
        import jax.numpy as jnp

        def resize(x: "jax.Array", length: "jax.Array") -> Sequence["jax.Array"]:
            missing = max(len(length) - x.shape[1], 0)
            return [jnp.pad(x[:, : len(length)], [(0, 0), (0, missing), (0, 0)])]

        return resize

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def pullback(
        self, inputs: _Variables, outputs: _Variables, cotangents: _Variables
    ) -> list[Variable]:
        length = length_carrier(lengths(inputs[0])[1])
        return [self(*_or_zeros(cotangents, outputs), length), disconnected_type()]

    def pushforward(
        self, inputs: _Variables, outputs: _Variables, tangents: _Variables
    ) -> list[Variable]:
        return [self(*_or_zeros(tangents[:1], inputs[:1]), inputs[1])]
