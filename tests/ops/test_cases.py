"""The rules that every op keeps, on the table of cases."""

import dataclasses
import pickle

import numpy as np
import pytensor
import pytest
from pytensor.graph import vectorize_graph
from pytensor.graph.traversal import toposort

import bayesops as bo
from bayesops.ops.fourier.filter_op import FilterGradient
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.pullback import GradientOp
from bayesops.rows.graphs import evaluate
from tests.ops.cases import CASES, TYPICAL
from tests.ops.driver import (
    PYTHON,
    assert_close,
    call,
    check_case,
    check_results,
    compile_case,
    graph,
    variable,
)

pytestmark = pytest.mark.starts_first

every_case = pytest.mark.parametrize("case", CASES, ids=str)
typical_cases = pytest.mark.parametrize("case", TYPICAL, ids=str)
ONE_PER_OP = list({case.op: case for case in reversed(TYPICAL)}.values())
one_case_per_op = pytest.mark.parametrize("case", ONE_PER_OP, ids=str)


def test_the_table_covers_every_op():
    assert {case.op for case in TYPICAL} == set(bo.ops.__all__) - {"mixture_logp"}


@every_case
def test_kernels(case):
    check_case(case, PYTHON)


@typical_cases
def test_the_axes_declared_independent_are(case):
    inputs, _, cost = graph(case)
    known = {inputs[name]: np.asarray(array, float) for name, array in case.inputs.items()}
    nodes = toposort([cost, *pytensor.grad(cost, list(inputs.values()))])
    for node in (node for node in nodes if isinstance(node.op, FusedOp)):
        op, arrays = node.op, [evaluate(source, known) for source in node.inputs]
        assert op.independent_axes()
        for label in op.independent_axes():

            def part(array, axes, label=label):
                return array.take([-1, 0, -1], axes.index(label)) if label in axes else array

            results = op.run(*map(part, arrays, op.input_axes().values()))
            for got, whole, axes in zip(results, op.run(*arrays), op.output_axes(), strict=True):
                if label in axes:
                    assert_close(got, part(whole, axes), 1e-10, f"{op} along {label}")


def test_float32_under_numba():
    """`test_edges` runs every case in float32, under the Python linker."""
    check_case(next(case for case in TYPICAL if case.op == "rfft"), "NUMBA", "float32")


@one_case_per_op
def test_numba_with_unknown_shapes_and_strided_arrays(case):
    function = compile_case(case, "NUMBA", static=False)
    check_results(case, function(*case.inputs.values()))
    strided = [np.stack([a, a], axis=-1)[..., 0] for a in case.inputs.values()]
    check_results(case, function(*strided))
    for array, original in zip(strided, case.inputs.values(), strict=True):
        np.testing.assert_array_equal(array, original)


@pytest.mark.parametrize("case", TYPICAL + [c for c in CASES if c.label == "empty"], ids=str)
def test_jax(case):
    check_case(case, "JAX", static=False)


@typical_cases
def test_shapes_are_inferred_without_running_the_op(case):
    expected = [out.shape for out in case.reference()]
    assert [out.type.shape for out in graph(case)[1]] == expected

    inputs, outputs, _ = graph(case, static=False)
    shapes = pytensor.function(
        list(inputs.values()),
        [out.shape for out in outputs],
        mode=PYTHON.including("ShapeOpt", "canonicalize"),
        on_unused_input="ignore",
    )
    assert not any(isinstance(node.op, FusedOp) for node in shapes.maker.fgraph.apply_nodes)
    assert [tuple(shape) for shape in shapes(*case.inputs.values())] == expected


@one_case_per_op
def test_takes_arrays_and_pickles(case):
    outputs = pickle.loads(pickle.dumps(call(case, case.inputs)))
    for got, want in zip(outputs, case.reference(), strict=True):
        assert_close(got.eval(mode=PYTHON), want, 1e-10)
    function = pickle.loads(pickle.dumps(compile_case(case, PYTHON, static=False)))
    check_results(case, function(*case.inputs.values()))


@pytest.mark.parametrize(
    "case", [c for c in TYPICAL if len(c.inputs) > 1 and "fft" not in c.op], ids=str
)
def test_each_gradient_alone(case):
    inputs, _, cost = graph(case)
    together = compile_case(case, PYTHON)(*case.inputs.values())[1:]
    for position, (name, value) in enumerate(inputs.items()):
        alone = pytensor.function(
            list(inputs.values()),
            pytensor.grad(cost, value),
            mode=PYTHON.including("bayesops_one_pass"),
            on_unused_input="ignore",
        )
        assert_close(alone(*case.inputs.values()), together[position], 1e-12, name)
        for node in alone.maker.fgraph.apply_nodes:
            if isinstance(node.op, FilterGradient):  # all but x reach it through the gain
                assert node.op.wanted[0] != any(node.op.wanted[1:]) == (position > 0)
            elif isinstance(node.op, GradientOp):
                assert np.flatnonzero(node.op.wanted).tolist() == [position]


@typical_cases
def test_second_derivatives(case):
    """A Hessian-vector product of a quadratic cost, against differences of the gradient."""
    inputs, outputs, cost = graph(case)
    variables = list(inputs.values())
    gradients = pytensor.grad(cost + sum((out**2).sum() for out in outputs), variables)
    directions = [case.direction(name) for name in inputs]
    along = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
    products = pytensor.function(variables, pytensor.grad(along, variables), mode=PYTHON)
    first = pytensor.function(variables, gradients, mode=PYTHON)
    ahead, behind = (
        first(*(a + h * d for a, d in zip(case.inputs.values(), directions, strict=True)))
        for h in (1e-6, -1e-6)
    )
    for name, got, a, b in zip(inputs, products(*case.inputs.values()), ahead, behind, strict=True):
        assert_close(got, (a - b) / 2e-6, 1e-6, name)


@one_case_per_op
@pytest.mark.parametrize("static", [True, False])
def test_pushforward(case, static):
    inputs, _, cost = graph(case, static=static)
    name, value = next(iter(inputs.items()))
    slope = pytensor.gradient.pushforward(
        cost, value, pytensor.tensor.constant(case.direction(name)), use_op_pushforward=True
    )
    got = slope.eval(
        {inputs[n]: a for n, a in case.inputs.items()}, mode=PYTHON, on_unused_input="ignore"
    )
    assert got == pytest.approx(case.slope(name), rel=1e-5)


def check_vectorised(case, name, mode):
    inputs, outputs, cost = graph(case, static=False)
    results = [*outputs, *pytensor.grad(cost, list(inputs.values()))]
    stack = np.stack([case.inputs[name], 1.1 * case.inputs[name]])
    batch = variable(name, stack, static=False)
    batched = vectorize_graph(results, {inputs[name]: batch})
    function = pytensor.function(list((inputs | {name: batch}).values()), batched, mode=mode)
    values = function(*(case.inputs | {name: stack}).values())
    for i, member in enumerate(stack):
        # What does not depend on the batch comes back without its axis.
        one = [v[i] if v.ndim > r.ndim else v for v, r in zip(values, results, strict=True)]
        check_results(dataclasses.replace(case, inputs=case.inputs | {name: member}), one)


@one_case_per_op
def test_vectorises_over_each_input(case):
    for name in case.inputs:
        check_vectorised(case, name, PYTHON)


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
@pytest.mark.parametrize(
    "op", [pytest.param("gaussian_mixture_logp", marks=pytest.mark.slow), "rfft"]
)
def test_vectorises_when_compiled(op, mode):
    check_vectorised(next(case for case in TYPICAL if case.op == op), "x", mode)


@one_case_per_op
def test_an_unknown_device_is_refused(case):
    with pytest.raises(ValueError, match="Unknown device"):
        call(case, case.inputs, device="abacus")
