"""The table of cases, and PyTorch's reference vectors, on a device."""

import json

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import bayesops as bo
from bayesops.ops.field.op import Eigenvalues, Synthesis
from bayesops.ops.fourier.op import Resize
from bayesops.ops.framework.base import FusedOp
from tests.ops.cases import CASES, TYPICAL
from tests.ops.driver import PYTHON, assert_close, check_case, compile_case, graph, variable
from tests.ops.test_edges import check_against_the_direct_sum

pytestmark = pytest.mark.slow

typical_cases = pytest.mark.parametrize("case", TYPICAL, ids=str)


def first_case(op):
    return next(case for case in TYPICAL if case.op == op)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(device, case):
    check_case(case, PYTHON, device=device)


@typical_cases
def test_float32(device, case):
    check_case(case, PYTHON, "float32", device=device)


@pytest.mark.parametrize("case", [case for case in TYPICAL if len(case.inputs) > 1], ids=str)
def test_each_gradient_alone(device, case):
    inputs, _, cost = graph(case, device=device)
    together = compile_case(case, PYTHON, device=device)(*case.inputs.values())
    for value, expected in zip(inputs.values(), together[-len(inputs) :], strict=True):
        alone = pytensor.function(
            list(inputs.values()),
            pytensor.grad(cost, value),
            mode=PYTHON.including("bayesops_one_pass"),
            on_unused_input="ignore",
        )
        assert_close(alone(*case.inputs.values()), expected, 1e-12, value.name)


@typical_cases
def test_the_host_only_reshapes(device, case):
    inputs, outputs, _ = graph(case, device=device)
    seeds = [output.type() for output in outputs]
    known = dict(zip(outputs, seeds, strict=True))
    gradients = pytensor.grad(None, list(inputs.values()), known_grads=known)
    function = pytensor.function([*inputs.values(), *seeds], outputs + gradients, mode=PYTHON)
    nodes = function.maker.fgraph.apply_nodes
    fused = [node.op for node in nodes if isinstance(node.op, FusedOp)]
    assert {op.device for op in fused if not isinstance(op, Resize)} == {device}
    arithmetic = [
        node.op
        for node in nodes
        if isinstance(node.op, pt.elemwise.Elemwise | pt.elemwise.CAReduce)
        and node.outputs[0].dtype == "float64"
        and not isinstance(node.op.scalar_op, pytensor.scalar.Second | pytensor.scalar.Identity)
    ]
    assert not arithmetic


@pytest.mark.parametrize("op", ["circular_convolve", "laplacian_smooth", "gaussian_rbf"])
def test_second_derivatives_match_the_cpu(device, op):
    case, products = first_case(op), []
    for name in ("cpu", device):
        inputs, outputs, _ = graph(case, device=name)
        variables = list(inputs.values())
        along = sum(g.sum() ** 2 for g in pytensor.grad((outputs[0] ** 2).sum(), variables))
        function = pytensor.function(variables, pytensor.grad(along, variables), mode=PYTHON)
        products.append(function(*case.inputs.values()))
    for want, got in zip(*products, strict=True):
        assert_close(got, want, 1e-10)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_wild_coordinates_stay_inside_the_image(device, mode, padding):
    wild = [np.nan, np.inf, -np.inf, 1e300, -1e19, 0.1]
    x, grid = np.arange(12.0).reshape(1, 1, 3, 4), np.stack(np.meshgrid(wild, wild), -1)[None]
    results = []
    for name in (device, "cpu"):
        inputs = [variable("x", x), variable("grid", grid)]
        out = bo.ops.grid_sample(*inputs, mode, padding, device=name)
        gradients = pytensor.grad(None, inputs, known_grads={out: pt.ones(out.type.shape)})
        results.append(pytensor.function(inputs, [out, *gradients], mode=PYTHON)(x, grid))
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-10)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_float32_finds_its_place_in_a_wide_image(device, mode, padding):
    """A position near pixel 50,000 has only two digits after the point."""
    rng = np.random.default_rng(0)
    x, grid = rng.normal(size=(1, 1, 4, 50_001)), rng.uniform(-1.2, 1.2, (1, 4, 500, 2))
    grid[0, 0] *= 9
    grid[0, 1, :21] = np.arange(-10, 11)[:, None] / 2  # ties and turning points
    grid[0, 1, 21:25, 0] = np.nan, np.inf, -np.inf, 1e6
    results = []
    for name, dtype in ((device, "float32"), ("cpu", "float64")):
        inputs = [variable("x", x, dtype), variable("grid", grid, dtype)]
        out = bo.ops.grid_sample(*inputs, mode, padding, device=name)
        gradients = pytensor.grad(None, inputs, known_grads={out: pt.ones(out.type.shape, dtype)})
        function = pytensor.function(inputs, [out, *gradients], mode=PYTHON)
        results.append(function(x.astype("f4"), grid.astype("f4")))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-6)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("weights", 1, 0.0), ("weights", 1, -0.1), ("chol", (0, 1, 1), 0.0), ("x", 2, 1e200)],
)
def test_gaussian_mixture_edges_match_the_cpu(device, name, index, value):
    arrays = {key: a.copy() for key, a in first_case("gaussian_mixture_logp").inputs.items()}
    arrays[name][index] = value
    results = []
    for target in (device, "cpu"):
        inputs = [variable(key, array) for key, array in arrays.items()]
        out = bo.ops.gaussian_mixture_logp(*inputs, device=target)
        function = pytensor.function(inputs, [out, *pytensor.grad(out.sum(), inputs)], mode=PYTHON)
        results.append(function(*arrays.values()))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-10)


def test_a_bucket_out_of_range_is_refused(device):
    x, buckets = np.ones((1, 1, 1, 2)), pt.lvector()
    out = bo.ops.compact_bilinear_pooling(x, x, 4, h1=buckets, device=device)
    with pytest.raises(ValueError, match="from 0 to output_dim - 1"):
        out.eval({buckets: [0, 4]}, mode=PYTHON)


def test_a_long_filter_gives_the_direct_sum(device):
    check_against_the_direct_sum(PYTHON, device)


def test_a_field_of_waves(device):
    results = []
    for name in (device, "cpu"):
        ls = pt.dscalar()
        with pm.Model() as model:
            field = bo.GridGP(pm.gp.cov.Matern32(1, ls), 400, device=name).prior("f", n_outputs=2)
        noise = model["f_rotated_"]
        outputs = [field, *pytensor.grad(pt.sin(field).sum(), [ls, noise])]
        values = np.random.default_rng(0).normal(size=noise.type.shape)
        results.append(pytensor.function([ls, noise], outputs, mode=PYTHON)(30.0, values))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-9)


def test_a_field_and_its_density(device):
    rng = np.random.default_rng(0)
    lags, noise = rng.uniform(size=(2, 3, 4)), rng.normal(size=(3, 4, 6))
    results = []
    for name in (device, "cpu"):
        inputs = [variable("lags", lags), variable("noise", noise)]
        eigenvalues = Eigenvalues(device=name, torus=noise.shape)(inputs[0])
        field = Synthesis(device=name, torus=noise.shape, grid=(3, 2, 5))(eigenvalues, inputs[1])
        logp = pm.logp(bo.CirculantNormal.dist(0, [3.0, 1, 0, 0, 1], device=name), field)
        outputs = [field, logp, *pytensor.grad(logp.sum(), inputs)]
        results.append(pytensor.function(inputs, outputs, mode=PYTHON)(lags, noise))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-10)


VECTORS = [case.op for case in TYPICAL if case.op != "convolve"] + ["mixture_logp"]


@pytest.mark.parametrize("op", sorted(set(VECTORS)))
def test_reference_vectors(device, shared, op):
    vectors = np.load(shared / "vectors" / f"{op.removesuffix('_pooling')}.npz")
    for case in sorted({key.split("/")[0] for key in vectors}):
        data = {key.split("/")[1]: vectors[key] for key in vectors if key.startswith(f"{case}/")}
        options = json.loads(str(data.pop("options")))
        options.pop("uniform", None)
        on_knots = options.pop("on_knots", False)
        given = {k: a for k, a in data.items() if not k.startswith(("out", "cot", "grad_"))}
        free = {k: variable(k, a) for k, a in given.items() if f"grad_{k}" in data}
        outputs = getattr(bo.ops, op)(**given | free, **options, device=device)
        suffixes = ["_re", "_im"] if isinstance(outputs, tuple) else [""]
        outputs = dict(zip(suffixes, outputs if len(suffixes) > 1 else [outputs], strict=True))
        cost = sum((out * data[f"cot{suffix}"]).sum() for suffix, out in outputs.items())
        results = {f"out{suffix}": out for suffix, out in outputs.items()}
        results |= {f"grad_{k}": pytensor.grad(cost, v) for k, v in free.items()}
        if on_knots:
            del results["grad_grid"]
        function = pytensor.function([*free.values()], [*results.values()], mode=PYTHON)
        for name, got in zip(results, function(*(data[k] for k in free)), strict=True):
            atol = 1e-9 * np.abs(data[name]).max(initial=0) + 1e-13
            np.testing.assert_allclose(got, data[name], 0, atol, err_msg=f"{case} {name}")
