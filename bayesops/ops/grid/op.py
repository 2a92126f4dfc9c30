"""`affine_grid`, `grid_sample` and their Ops."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.framework.base import as_floats
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.layout import length_carrier
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes
from bayesops.ops.grid import cpu, formulas, gpu
from bayesops.ops.grid.cpu import PADDINGS, TAPS


def affine_grid(
    theta: TensorLike,
    size: Sequence[int | TensorVariable],
    align_corners: bool = False,
    *,
    device: str | None = None,
) -> TensorVariable:
    """The grid at which `grid_sample` applies an affine map, as in PyTorch.

    Parameters
    ----------
    theta : (N, 2, 3) or (N, 3, 4)
        Maps ``(x, y[, z], 1)`` in the output to a position in the input, both from -1 to 1.
    size : (N, C, H, W) or (N, C, D, H, W)
        The shape of the output image. C is not used.
    align_corners : bool
        Whether -1 and 1 are the centres of the outermost pixels, or their outer edges.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Returns
    -------
    (N, H, W, 2) or (N, D, H, W, 3)

    References
    ----------
    Jaderberg et al. (2015) use this op and `grid_sample` as a spatial transformer.

    Examples
    --------
    The identity map gives the (x, y) of each pixel's centre:

    >>> import bayesops as bo
    >>> identity = [[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]]
    >>> bo.ops.affine_grid(identity, size=(1, 1, 1, 2)).eval()[0, 0]
    array([[-0.5,  0. ],
           [ 0.5,  0. ]])
    """
    (theta,) = as_floats(theta)
    size = tuple(size)
    tensors = [pt.as_tensor_variable(length) for length in size]
    if (
        len(size) not in (4, 5)
        or any(length.ndim or "int" not in length.dtype for length in tensors)
        or any(getattr(length, "data", 0) < 0 for length in tensors)
    ):
        raise ValueError(f"size must be the lengths (N, C, H, W) or (N, C, D, H, W), not {size}.")
    dims, carrier = len(size) - 2, length_carrier(*size)
    expected = (carrier.type.shape[0], dims, dims + 1)
    if theta.ndim != 3 or any(
        None not in pair and pair[0] != pair[1]
        for pair in zip(theta.type.shape, expected, strict=True)
    ):
        raise ValueError(
            f"theta has shape {theta.type.shape}, but must have {expected} for size {size}."
        )
    op = AffineGrid(device=resolve_device(device), dims=dims, align_corners=bool(align_corners))
    return op(theta, carrier)


def grid_sample(
    x: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    device: str | None = None,
) -> TensorVariable:
    """Interpolate images or volumes at the points of a grid, as in PyTorch.

    Parameters
    ----------
    x : (N, C, H, W) or (N, C, D, H, W)
    grid : (N, H_out, W_out, 2) or (N, D_out, H_out, W_out, 3)
        Positions ``(x, y[, z])`` along W, H and D; the image spans -1 to 1. A NaN coordinate
        gives NaN, and so does an infinite one under reflection.
    mode : "bilinear", "nearest" or "bicubic"
        "bilinear" is trilinear for volumes, and "bicubic" is for images only.
    padding_mode : "zeros", "border" or "reflection"
        What lies outside the image.
    align_corners : bool
        Whether -1 and 1 are the centres of the outermost pixels, or their outer edges.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Returns
    -------
    (N, C, H_out, W_out) or (N, C, D_out, H_out, W_out)

    References
    ----------
    The cubic is that of Keys (1981).

    Examples
    --------
    Read a 2 x 2 image at its centre, and at its top right pixel:

    >>> import bayesops as bo
    >>> image = [[[[0.0, 1.0], [2.0, 3.0]]]]
    >>> bo.ops.grid_sample(image, [[[[0.0, 0.0], [0.5, -0.5]]]]).eval()
    array([[[[1.5, 1. ]]]])
    """
    x, grid = as_floats(x, grid)
    for name, choice, known in (("mode", mode, TAPS), ("padding_mode", padding_mode, PADDINGS)):
        if choice not in known:
            raise ValueError(f"{name} must be one of {', '.join(known)}, not {choice!r}.")
    if x.ndim not in (4, 5):
        raise ValueError(
            f"x has shape {x.type.shape}, but must have (N, C, H, W) or (N, C, D, H, W)."
        )
    if x.ndim == 5 and mode == "bicubic":
        raise ValueError('mode="bicubic" is for images. Use "bilinear" or "nearest" for volumes.')
    op = GridSample(
        device=resolve_device(device),
        dims=x.ndim - 2,
        mode=mode,
        padding_mode=padding_mode,
        align_corners=bool(align_corners),
    )
    return op(x, grid)


def _image_axes(dims: int) -> Axes:
    return ("D", "H", "W")[-dims:]


class AffineGrid(DifferentiableOp):
    __props__ = ("device", "dims", "align_corners")
    dims: int
    align_corners: bool
    differentiable_inputs = 1

    def input_axes(self) -> dict[str, Axes]:
        return {
            "theta": ("N", self.dims, self.dims + 1),
            "size": ("N", "C", *_image_axes(self.dims), 0),
        }

    def output_axes(self) -> list[Axes]:
        return [("N", *_image_axes(self.dims), self.dims)]

    def independent_axes(self) -> Axes:
        return ("N",)

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        theta, size = inputs
        return [formulas.affine_grid(theta, size, self.align_corners)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.affine_kernels(self.dims)[0], (self.align_corners,)

    def gpu_launches(self) -> Launches:
        return gpu.AFFINE

    def gradient_type(self) -> type[GradientOp]:
        return AffineGridGradient


class AffineGridGradient(GradientOp):
    __props__ = (*AffineGrid.__props__, "wanted")
    dims: int
    align_corners: bool
    forward_type = AffineGrid

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.affine_kernels(self.dims)[1], (self.align_corners,)

    def gpu_launches(self) -> Launches:
        return gpu.AFFINE


class GridSample(DifferentiableOp):
    __props__ = ("device", "dims", "mode", "padding_mode", "align_corners")
    dims: int
    mode: str
    padding_mode: str
    align_corners: bool
    differentiable_inputs = 2

    def _grid_axes(self) -> Axes:
        return tuple(f"{axis}_out" for axis in _image_axes(self.dims))

    def input_axes(self) -> dict[str, Axes]:
        return {
            "x": ("N", "C", *_image_axes(self.dims)),
            "grid": ("N", *self._grid_axes(), self.dims),
        }

    def output_axes(self) -> list[Axes]:
        return [("N", "C", *self._grid_axes())]

    def independent_axes(self) -> Axes:
        return "N", "C", *self._grid_axes()

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x, grid = inputs
        return [formulas.grid_sample(x, grid, self.mode, self.padding_mode, self.align_corners)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        value, _ = cpu.sampling_kernels(self.dims, TAPS[self.mode])
        return value, (PADDINGS[self.padding_mode], self.align_corners)

    def gpu_launches(self) -> Launches:
        return gpu.SAMPLING

    def gradient_type(self) -> type[GradientOp]:
        return GridSampleGradient


class GridSampleGradient(GradientOp):
    __props__ = (*GridSample.__props__, "wanted")
    dims: int
    mode: str
    padding_mode: str
    align_corners: bool
    forward_type = GridSample

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        _, gradient = cpu.sampling_kernels(self.dims, TAPS[self.mode])
        return gradient, (PADDINGS[self.padding_mode], self.align_corners, *self.wanted)

    def gpu_launches(self) -> Launches:
        return gpu.SAMPLING
