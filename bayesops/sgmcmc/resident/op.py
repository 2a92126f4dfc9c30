"""Copy a batch's rows out of data that are on a GPU."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pytensor.tensor import TensorVariable

from bayesops._gpu.device import Array
from bayesops._gpu.runtime import Runtime, groups_for
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.checks import numbered_axes
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.shapes import Axes

_SOURCE = Path(__file__).with_name("kernel.cu")


class TakeRows(FusedOp):
    """`data[rows].astype(dtype)`. Both inputs are float64, as all of a sampler's data are."""

    __props__ = ("device", "ndim", "dtype")
    ndim: int
    dtype: str

    def input_axes(self) -> dict[str, Axes]:
        return {"data": numbered_axes(self.ndim), "rows": ("batch",)}

    def output_axes(self) -> list[Axes]:
        return [("batch", *numbered_axes(self.ndim)[1:])]

    def output_dtype(self, inputs: Sequence[TensorVariable]) -> str:
        return self.dtype

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        data, rows = inputs
        return [data[rows.astype("int64")].astype(self.dtype)]

    def gpu_launches(self) -> Launches:
        return Launches(TakeRows._run, adapt_example=TakeRows._adapt_example)

    def _adapt_example(self, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        arrays[1] = rng.integers(len(arrays[0]), size=arrays[1].shape).astype(float)

    def _run(self, gpu: Runtime, data: Array, rows: Array) -> list[Array]:
        out = gpu.empty((rows.size, *data.shape[1:]), self.dtype)
        sizes = out.size, data.shape[0], math.prod(data.shape[1:])
        gpu.kernels(_SOURCE, out.dtype).take_rows(groups_for(out.size), data, rows, out, *sizes)
        return [out]
