"""The Op that every fused op extends."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Self, cast

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops._gpu.device import DeviceError
from bayesops._gpu.memory import Origin
from bayesops._internals.of_pytensor import register_lowering
from bayesops.ops.framework import jax_lowering, node_call, numba_lowering, on_device
from bayesops.ops.framework.jax_lowering import JaxFunction
from bayesops.ops.framework.node_call import Cell, Cells
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.shapes import Axes, AxisLength, Shape, axis_lengths, check_shapes

type Variables = Sequence[Variable]
type SymbolicShapes = Sequence[Sequence[AxisLength]]


def as_tensor(value: TensorLike) -> TensorVariable:
    """A variable as it is, or a constant with its own copy of an array.

    PyTensor's constants share the array's memory, so a later edit would reach some uses of it and
    not those that were folded or sent to a device.
    """
    tensor = pt.as_tensor_variable(value)
    if isinstance(value, Variable) or not isinstance(tensor, Constant):
        return tensor
    return pt.constant(tensor.data.copy(), dtype=tensor.dtype)


def as_floats(*values: TensorLike) -> list[TensorVariable]:
    """Give arrays and variables one float dtype: float32 only if no wider float is present.

    Python numbers and integer arrays adopt the dtype of the rest.
    """
    tensors = [as_tensor(value) for value in values]
    for tensor in tensors:
        if tensor.dtype.startswith("complex"):
            raise TypeError("Complex inputs are not supported. Pass real and imaginary parts.")
    floats = {
        tensor.dtype
        for tensor, value in zip(tensors, values, strict=True)
        if tensor.dtype.startswith("float") and type(value) is not float
    }
    dtype = "float64" if "float64" in floats else "float32" if floats else pytensor.config.floatX
    return [
        pt.constant(np.asarray(value, dtype)) if type(value) is float else tensor.astype(dtype)
        for tensor, value in zip(tensors, values, strict=True)
    ]


def connected(variable: Variable) -> bool:
    """Whether a tangent or cotangent carries a derivative."""
    return not isinstance(variable.type, DisconnectedType)


class FusedOp(Op):
    """An op given by its axes, a plain-PyTensor formula and a kernel.

    Subclasses list their options in `__props__`, `device` first. Each back end has one method:
    `cpu_kernel`, `gpu_launches` and `jax_function`. The formula serves JAX by default, and every
    derivative that the subclass does not supply through `pullback`.
    """

    __props__: tuple[str, ...] = ("device",)
    device: str
    # Whether a node whose inputs are all data keeps its outputs until the data change.
    is_remembered: ClassVar[bool] = False
    # Whether a CPU node moves to a GPU when it stands between two ops there.
    follows_its_neighbours: ClassVar[bool] = False

    def __init__(self, **props: object) -> None:
        for name in self.__props__:
            setattr(self, name, props.pop(name))
        if props:
            raise TypeError(f"{type(self).__name__} has no option {', '.join(props)}")

    def with_props(self, **changes: object) -> Self:
        return type(self)(**{**self._props_dict(), **changes})

    def identity(self) -> object:
        """Its `repr` tells the op from every other, and is the same in every process."""
        return type(self), self._props_dict()

    def input_axes(self) -> dict[str, Axes]:
        """Each input's name, as users know it, and its axes."""
        raise NotImplementedError

    def output_axes(self) -> list[Axes]:
        """Each output's axes. A name that no input has needs `derived_lengths`."""
        raise NotImplementedError

    def input_ranks(self) -> list[int]:
        return [len(axes) for axes in self.input_axes().values()]

    def output_ranks(self) -> list[int]:
        return [len(axes) for axes in self.output_axes()]

    def computes(self, output: int) -> bool:
        """If not, that output may hold anything."""
        return True

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        check_shapes(self.input_axes(), shapes)

    def independent_axes(self) -> Axes:
        """The axes along which entry i of an output uses only entry i of the inputs.

        Inputs without the axis are shared. A sampler may take batches of rows along these.
        """
        return ()

    def derived_lengths(self, lengths: dict[str, AxisLength]) -> dict[str, AxisLength]:
        """Lengths of output-only axes, from those of the inputs."""
        return {}

    def output_dtype(self, inputs: Sequence[TensorVariable]) -> str:
        return [value.dtype for value in inputs if value.dtype.startswith("float")][-1]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        """The outputs in plain PyTensor."""
        raise NotImplementedError

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        """The kernel, and the fixed values to pass after the arrays.

        It gets C-contiguous arrays whose shapes fit `input_axes`, and must not write to
        them. It returns a tuple of new arrays, which ends with one for each output.
        """
        raise NotImplementedError

    def rehearse(self, node: Apply) -> None:
        """Compile the `deferred` parts of the kernel that this node will run, if it has any."""

    def gpu_launches(self) -> Launches:
        raise DeviceError(f'{type(self).__name__} has no GPU kernel. Pass device="cpu".')

    def on_cpu_in_float64(self) -> "FusedOp":
        """The op that a device is compared with. It gets float64 inputs."""
        return self.with_props(device="cpu")

    def check_device(self, dtypes: tuple[str, ...]) -> float:
        """How far the device is from the CPU on a small case. Raises if it is too far."""
        return on_device.compare_with_cpu(self, dtypes)

    def jax_function(self, node: Apply) -> JaxFunction:
        """A JAX function from the inputs to a sequence of outputs."""
        return jax_lowering.lower_formula(self, node)

    def run(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """Compute the outputs from Python."""
        if self.device != "cpu":
            self.check_device(tuple(array.dtype.name for array in arrays))
            return on_device.launch(self, arrays, [Origin(name) for name in self.input_axes()])
        kernel, options = self.cpu_kernel()
        return kernel(*map(numba_lowering.as_kernel_input, arrays), *options)[
            -len(self.output_axes()) :
        ]

    def check_and_run(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        self.check_shapes([array.shape for array in arrays])
        return self.run(*arrays)

    def threaded_above(self) -> tuple[int, int] | None:
        """An input's position and a size. With threads on, a larger one goes through `run`."""
        return None

    @property
    def gufunc_signature(self) -> str:
        def side(layouts: Iterable[Axes]) -> str:
            labels = ((a if isinstance(a, str) else f"n{a}" for a in axes) for axes in layouts)
            return ",".join(f"({','.join(axes)})" for axes in labels)

        return f"{side(self.input_axes().values())}->{side(self.output_axes())}"

    def output_shapes[Length: AxisLength](
        self, shapes: Sequence[Sequence[Length]]
    ) -> list[tuple[Length, ...]]:
        """Known lengths give numbers, and symbolic ones give variables."""
        lengths = axis_lengths(self.input_axes(), shapes)
        lengths |= self.derived_lengths(lengths)
        outputs = [
            tuple(label if isinstance(label, int) else lengths[label] for label in axes)
            for axes in self.output_axes()
        ]
        return cast(list[tuple[Length, ...]], outputs)

    def make_node(self, *values: TensorLike) -> Apply:
        inputs = [pt.as_tensor_variable(value) for value in values]
        shapes = [value.type.shape for value in inputs]
        self.check_shapes(shapes)
        dtype = self.output_dtype(inputs)
        outputs = [pt.tensor(dtype=dtype, shape=shape) for shape in self.output_shapes(shapes)]
        return Apply(self, inputs, outputs)

    def infer_shape(self, node: Apply, input_shapes: SymbolicShapes) -> SymbolicShapes:
        return self.output_shapes(input_shapes)

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], output_storage: Sequence[Cell]
    ) -> None:
        arrays = [np.asarray(a, v.dtype) for a, v in zip(inputs, node.inputs, strict=True)]
        for cell, output in zip(output_storage, self.check_and_run(*arrays), strict=True):
            cell[0] = output

    def make_thunk(
        self,
        node: Apply,
        storage_map: Cells,
        compute_map: Cells | None,
        no_recycling: Variables,
        impl: str | None = None,
    ) -> Callable[[], object]:
        if node_call.keeps_state(node):
            return node_call.make_thunk(node, storage_map, compute_map)
        return super().make_thunk(node, storage_map, compute_map, no_recycling, impl)

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        return formula_pullback(self.formula, inputs, cotangents)

    def pushforward(
        self, inputs: Variables, outputs: Variables, tangents: Variables
    ) -> list[Variable]:
        fresh = [value.type() for value in inputs]
        moving = [i for i, tangent in enumerate(tangents) if connected(tangent)]
        directions = [fresh[i].type() for i in moving]
        result = pytensor.gradient.pushforward(
            self.formula(*fresh),
            [fresh[i] for i in moving],
            directions,
            disconnected_outputs="ignore",
        )
        actual = [*inputs, *(tangents[i] for i in moving)]
        return graph_replace(
            result, dict(zip(fresh + directions, actual, strict=True)), strict=False
        )


def formula_pullback(
    formula: Callable[..., Sequence[TensorVariable]], inputs: Variables, cotangents: Variables
) -> list[Variable]:
    """Differentiate a formula, giving one cotangent for each input.

    It is built on fresh inputs, or a variable that fills two arguments would count twice.
    """
    fresh = [value.type() for value in inputs]
    known, actual = {}, dict(zip(fresh, inputs, strict=True))
    for output, cotangent in zip(formula(*fresh), cotangents, strict=True):
        if connected(cotangent):
            stand_in = cotangent.type()
            # The copy keeps two outputs apart when the formula returns one variable twice.
            known[output.copy()], actual[stand_in] = stand_in, cotangent
    if not known:
        return [disconnected_type() for _ in inputs]
    gradients = pytensor.grad(None, fresh, known_grads=known, disconnected_inputs="ignore")
    return graph_replace(gradients, actual, strict=False)


register_lowering(FusedOp)(numba_lowering.lower)
jax_lowering.register_on_first_use(FusedOp)
