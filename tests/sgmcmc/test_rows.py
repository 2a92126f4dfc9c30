"""Each op's rule: what it accepts must add up to NumPy's result, far from where it was analysed."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytensor import ifelse
from pytensor.compile.builders import OpFromGraph
from scipy import special

import bayesops as bo
from bayesops.ops.fourier import device_filters
from bayesops.rows import NotRowwiseError, RowSelector, graphs
from bayesops.rows.roles import Use
from bayesops.rows.rules import input_roles
from bayesops.sgmcmc import likelihood

N = 4  # other axes have this length too, so a rule cannot go by lengths
rng = np.random.default_rng(0)
RAIN = rng.uniform(0, 3, (N, N, 2))
SQUARE, ROWS, LABEL = rng.normal(size=(N, N)), np.arange(N), np.array([2, 0, 0, 3])
# At the first, which is where the graph is analysed, no rain exceeds the threshold.
THRESHOLDS = (4.0, 1.5, -2.0, -30.0)


def split(function, minibatch=False):
    """The rows' log-likelihoods from two shuffled batches, as a function of the threshold."""
    t, count = pt.dscalar("t"), pt.lscalar()
    known = {t: np.array(THRESHOLDS[0])}
    rain = graphs.stand_in(RAIN, known) if minibatch else pt.as_tensor(RAIN)
    [frozen] = graphs.freeze([function(rain, t)], {}, known)
    selector = RowSelector(count, known, {rain: RAIN} if minibatch else {})
    batch = selector.select(frozen, 0)

    def log_likelihoods(threshold):
        result = np.empty(N)
        for rows in ([2], [3, 0, 3, 1, 0]):
            known = {column.batch: column.data[rows] for column in selector.columns}
            known |= {t: np.array(threshold), count: np.array(len(rows))}
            result[rows] = graphs.evaluate(batch, known)
        return result

    return log_likelihoods


def weighted_rows(x):
    """One number for each row, which depends on where each of the row's entries is."""
    flat = x.reshape((N, -1))
    xp = pt if isinstance(x, pt.TensorVariable) else np
    return (flat * xp.cos(xp.arange(flat.shape[1]) * 1.0)).sum(1)


def along(axis, index):
    return (*[slice(None)] * axis, index)


def put(xp, x, index, values, add=False):
    if xp is pt:
        return x[index].inc(values) if add else x[index].set(values)
    x = x.copy()
    if add:
        np.add.at(x, index, values)
    else:
        x[index] = values
    return x


def cube(x):
    return x.reshape((N, N, 2))


def with_axis_last(step):
    return lambda xp, x, a, n: xp.moveaxis(step(xp, xp.moveaxis(x, a, -1), n), -1, a)


# Each runs in NumPy or PyTensor, and mixes the entries along axis a, of length n, and no others.
STEPS = {
    "cumsum": lambda xp, x, a, n: xp.cumsum(x, a),
    "sort": lambda xp, x, a, n: xp.sort(-x, a),
    "roll": lambda xp, x, a, n: xp.roll(x, 1, a),
    "reverse": lambda xp, x, a, n: x[along(a, slice(None, None, -1))],
    "gather": lambda xp, x, a, n: x[along(a, np.arange(n) // 2)],
    "centre": lambda xp, x, a, n: x - x.mean(a, keepdims=True),
    "largest": lambda xp, x, a, n: x + x.max(a, keepdims=True),
    "softmax": lambda xp, x, a, n: (pt.special if xp is pt else special).softmax(x, axis=a),
    "first": lambda xp, x, a, n: x * xp.sin(x[along(a, slice(1))]),
    "lag": lambda xp, x, a, n: put(xp, x, along(a, slice(1, None)), x[along(a, slice(-1))]),
    "scatter": lambda xp, x, a, n: put(xp, x, along(a, np.arange(n) // 2), x, add=True),
    "product": with_axis_last(lambda xp, x, n: x @ np.tri(n)),
    "solve": with_axis_last(lambda xp, x, n: xp.linalg.solve(np.tri(n), x[..., None])[..., 0]),
    "position": with_axis_last(lambda xp, x, n: x * np.arange(n) + x.shape[-1]),
    "mask": lambda xp, x, a, n: put(xp, x, x > 1, 0.5),
    "pad": lambda xp, x, a, n: xp.pad(x, [(int(i == a), 0) for i in range(3)], "wrap")[
        along(a, slice(n))
    ],
    "repeat": lambda xp, x, a, n: xp.repeat(x, 2, a)[along(a, slice(n))],
}
# These move the rows, or may.
REARRANGEMENTS = {
    "swap": lambda xp, x, a, n: xp.swapaxes(x, a, (a + 1) % 3),
    "reshape": lambda xp, x, a, n: x.reshape([(2, N, N), (N, 2, N), (N, N, 2)][a]),
    "diagonal": lambda xp, x, a, n: cube(x) + cube(x)[ROWS, ROWS][:, None],
    "pick": lambda xp, x, a, n: cube(x) + xp.expand_dims(cube(x)[ROWS, LABEL], a % 2),
}


def programs(steps, axes):
    return st.lists(st.tuples(st.sampled_from(sorted(steps)), axes), min_size=1, max_size=4)


def run(program, xp, rain, t):
    x, shadow = xp.maximum(rain - t, 0), RAIN
    for name, axis in program:
        step, n = (STEPS | REARRANGEMENTS)[name], shadow.shape[axis]
        x, shadow = step(xp, x, axis, n), step(np, shadow, axis, n)
    return weighted_rows(x)


def assert_adds_up(program, batches):
    for t in THRESHOLDS:
        np.testing.assert_allclose(batches(t), run(program, np, RAIN, t), atol=1e-9)


@settings(max_examples=80)
@given(programs(STEPS | REARRANGEMENTS, st.integers(0, 2)), st.booleans())
def test_whatever_is_accepted_adds_up(program, minibatch):
    try:
        batches = split(lambda rain, t: run(program, pt, rain, t), minibatch)
    except NotRowwiseError:
        assume(False)
    assert_adds_up(program, batches)


@pytest.mark.parametrize("name", STEPS)
def test_each_step_is_accepted_within_rows(name):
    program = [(name, 1)]
    assert_adds_up(program, split(lambda rain, t: run(program, pt, rain, t)))


# Data may say which other rows to read, as a group index does. Each step then computes them all.
@pytest.mark.parametrize("name", sorted(set(STEPS) - {"gather", "product", "position", "mask"}))
def test_each_step_is_refused_across_rows(name):
    with pytest.raises(NotRowwiseError, match=r"independent|reshape"):
        split(lambda rain, t: run([(name, 0)], pt, rain, t))


def scan(*arguments, **options):
    return pytensor.scan(*arguments, return_updates=False, **options)


def straight_through(x):
    inner = pt.dmatrix()
    return OpFromGraph([inner], [pt.round(inner)], pullback=lambda i, o, cotangents: cotangents)(x)


def two_states(x, t):
    def step(value, before, last, level, t):
        return last - 0.3 * before + value * level, pt.cos(level * t), value

    start = {"initial": x.T[:2], "taps": [-2, -1]}
    return scan(step, [x.T], [start, pt.constant(1.0, dtype="float64"), None], [t])[0].T


def nested_loops(x, t):
    def inner(value, last):
        return scan(pt.sin, outputs_info=[last + value], n_steps=2)[-1]

    return scan(inner, [x.T], [x[:, 0]]).T


SPARSE = pytensor.sparse.as_sparse_variable(scipy.sparse.csr_matrix(np.tri(N)))
# Functions of x, which is (N, N) and depends on the threshold t.
ACCEPTED = {
    "groups": lambda x, t: (SQUARE * t)[LABEL, :] + (RAIN * t)[LABEL[::-1], :, LABEL % 2] * x,
    "own label": lambda x, t: x[ROWS, LABEL] + x.T[LABEL, ROWS] + x[ROWS, ROWS],
    "take along": lambda x, t: pt.take_along_axis(x, pt.argsort(x, 1), 1),
    "one-hot": lambda x, t: x[ROWS, LABEL].inc(x[:, 0])[:, [1, 1]].inc(t),
    "row mask": lambda x, t: x[LABEL > 0].set(t)[LABEL >= 0],
    "full slices": lambda x, t: x[0:N:1] + x[:99][:N].inc(x),
    "split": lambda x, t: pt.mul(*pt.split(x, [2, 2], n_splits=2, axis=1)),
    "diagonals": lambda x, t: pt.linalg.kron(x, SQUARE[:1]).reshape((N, N, N)).diagonal(0, 1, 2),
    "median": lambda x, t: pt.median(x, axis=1) + x.argmax(1) + pm.math.logsumexp(x, 1),
    "interpolation": lambda x, t: pt.interp(x, [0.0, 1.0, 40.0], t * SQUARE[0, :3]),
    "choose": lambda x, t: pt.choose(LABEL, x.T),
    "branches": lambda x, t: pt.mul(*ifelse(t > 0, [x, x + 1], [x * t, x - 1])),
    "right-hand sides": lambda x, t: pt.linalg.solve_triangular(np.tri(N), x.T, lower=True).T,
    "stack of products": lambda x, t: (x @ RAIN).transpose(1, 0, 2),
    "sparse weights": lambda x, t: pytensor.sparse.dot(x, SPARSE),
    "own gradient": lambda x, t: straight_through(x),
    "loop in each row": two_states,
    "nested loops": nested_loops,
    "loop over rows": lambda x, t: scan(lambda row, t: pt.cumsum(row) * t, [x], None, [t]),
}


class Doubled(pytensor.graph.Op):
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]


ACCEPTED["the advice for an op with no rule"] = lambda x, t: pt.vectorize(Doubled(), "(k)->(k)")(x)
REFUSED = {
    "no rule for the operation Doubled": lambda x, t: Doubled()(x[:, 0]),
    "not independent.*Subtensor": lambda x, t: scan(pt.add, [x], [x[0] * 0 + t]),
    "not independent.*Scan": lambda x, t: scan(lambda v, s: (v + s, v * s), [x], [x[0], None])[1],
    "not independent.*summary": lambda x, t: scan(lambda v, s: v + s.sum(), [x.T], [x[:, 0]]).T,
    "not independent.*ExtractDiag": lambda x, t: pt.diagonal(x),
    "not independent.*Solve": lambda x, t: pt.linalg.solve(np.tri(N), x),
    "not independent.*AdvancedSet": lambda x, t: x[x > 0].set(x[x > 0][::-1]),
    "not independent.*summary of all": lambda x, t: x * x[x > 0].shape[0],
    "not independent.*Lrn": lambda x, t: bo.ops.local_response_norm(x.T, 2).T,
    "sparse matrix": lambda x, t: pytensor.sparse.dot(SPARSE, SQUARE * t),
}


def of_rain(function):
    return lambda rain, t: weighted_rows(function(pt.maximum(rain[..., 0] - t, 0), t))


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    function, t = of_rain(ACCEPTED[name]), pt.dscalar()
    batches = split(function)
    whole = function(pt.as_tensor(RAIN), t)
    for threshold in THRESHOLDS:
        expected = graphs.evaluate(whole, {t: np.array(threshold)})
        np.testing.assert_allclose(batches(threshold), expected, atol=1e-9)


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(NotRowwiseError, match=message):
        split(of_rain(REFUSED[message]))


def test_the_filters_of_a_device_separate_all_but_their_own_axes():
    x = pt.tensor(shape=(N, N, 2))
    smooth = device_filters.Smooth(device="cuda:0", ndim=3, axes=(1,))(x, 1.0, -1.0)
    convolved = device_filters.convolve(x, x[0], (1,), "cuda:0")
    for output in (smooth, convolved):
        assert input_roles(output.owner.op, output, 0, {})[:2] == [0, Use.WHOLE]
        with pytest.raises(NotRowwiseError, match="not independent"):
            input_roles(output.owner.op, output, 1, {})


def test_a_gradient_of_an_op_s_own_survives():
    with pm.Model(coords={"row": range(N)}) as model:
        pm.Potential("y", straight_through(SQUARE * pm.Flat("t")).sum(1), dims="row")
    t = pt.dscalar()
    known = {t: np.array(0.3)}
    parts = likelihood.split(model, {model.value_vars[0]: t}, known, pt.lscalar(), "row", 2)
    known = {t: np.array(0.3), parts.columns[0].batch: SQUARE[:2]}
    gradient = graphs.evaluate(pytensor.grad(parts.pointwise[0].sum(), t), known)
    assert gradient == pytest.approx(SQUARE[:2].sum())


def test_a_shape_that_depends_on_a_parameter_is_not_frozen():
    t = pt.dscalar()
    excess = pt.as_tensor(RAIN) - t
    [frozen] = graphs.freeze([excess[excess > 0].mean()], {}, {t: np.array(2.5)})
    assert graphs.evaluate(frozen, {t: np.array(1.0)}) == pytest.approx(RAIN[RAIN > 1].mean() - 1)


@pytest.mark.parametrize("sampler", ["sample_sgmcmc", "SGLD", "SGHMC"])
def test_dependence_that_vanishes_at_the_start_is_refused(sampler):
    rain = rng.uniform(0, 3, 200)
    with pm.Model(coords={"row": range(200)}):
        level = pt.cumsum(pt.maximum(rain - pm.Normal("t", 4, 3), 0))
        pm.Normal("y", level, observed=np.cumsum(np.maximum(rain - 2, 0)), dims="row")
        with pytest.raises(bo.InputError, match=r"'y': its rows are not independent.*Cum"):
            getattr(bo, sampler)(batch_dim="row", batch_size=20)
