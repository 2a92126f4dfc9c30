"""A PyMC model as a compiled function of one flat, unconstrained vector."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import numba
import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.exceptions import SamplingError
from pymc.pytensorf import compile as compile_graph
from pytensor.compile import Function
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from bayesops._densities import differentiate
from bayesops._errors import InputError
from bayesops._internals.of_numba import address_of
from bayesops._internals.of_pytensor import dispatcher_of
from bayesops._wording import listed
from bayesops.ops.framework.data import FrozenInput
from bayesops.rows import Column, graphs
from bayesops.sgmcmc import fused_terms, likelihood, resident, standardising, work
from bayesops.sgmcmc.inline_maths import compile_for_any_data, numba_mode
from bayesops.sgmcmc.kernels import centring, gradients

Point = Mapping[str, np.ndarray]

_WORK_PER_CALL = 3e5  # a call's arrays then fit in the processor's cache
_WORK_PER_CALL_ON_A_GPU = 1e8
_WORK_PER_EFFECT = 15  # to undo its standardising
_POSITIONS_PER_CALL = 32  # enough to share the cost of reading rows; Ctrl-C waits for them


class Target:
    """The log density of `values`, given the model's other variables.

    The data are copied, so later calls of `pm.set_data` do not reach it. `work_done` adds up the
    cost of every evaluation from Python. Once `centring` is set or `standardise` is called,
    positions are in other coordinates than the model's, and `unflatten` maps them back.
    """

    def __init__(
        self,
        model: Model,
        point: Point,
        values: Sequence[Variable] | None = None,
        batch_dim: str | None = None,
        batch_size: int | None = None,
        may_standardise: bool = False,
    ) -> None:
        values = model.value_vars if values is None else values
        self.names = {value.name: model.values_to_rvs[value].name for value in values}
        _check_variables(values, self.names)
        self.shapes = {value.name: np.shape(point[value.name]) for value in values}
        self.dtypes = {value.name: value.dtype for value in values}
        self.slices = _lay_out({name: math.prod(shape) for name, shape in self.shapes.items()})
        self.size = sum(math.prod(shape) for shape in self.shapes.values())

        # Not `pt.tensor`, which takes a name such as "long" for a dtype.
        inputs = {
            value: pt.TensorType(value.dtype, np.shape(point[value.name]))(rv.name)
            for value, rv in ((v, model.values_to_rvs[v]) for v in model.value_vars)
        }
        self._inputs = {value.name: variable for value, variable in inputs.items()}
        known = self._known(point)
        weights = pt.dvector("weights")
        split = likelihood.split(model, inputs, known, weights.shape[0], batch_dim, batch_size)
        _check_deterministic(split.terms)
        self._terms = split.terms
        self.priors = [factor.name for factor in [*model.free_RVs, *model.potentials]]
        self.effects = standardising.find_effects(model, inputs, known) if may_standardise else {}
        self._minibatches = {v: x for v, x in known.items() if v.name == "pm.Minibatch"}
        self.n_rows, self.batch_size = split.n_rows, split.batch_size
        self.all_rows = np.arange(self.n_rows)
        self.n_observations = max(
            self.n_rows,
            sum(
                math.prod(graphs.shape_of(split.terms[rv.name], known)) for rv in model.observed_RVs
            ),
        )
        self.cost, work_per_call = work.estimate(split, weights, self._known(point)), _WORK_PER_CALL
        standardised = sum(math.prod(self.shapes[name]) for name in self.effects)
        self.cost = self.cost._replace(fixed=self.cost.fixed + _WORK_PER_EFFECT * standardised)
        if resident.uses_gpu(split):
            split, work_per_call = resident.gather_on_gpu(split), _WORK_PER_CALL_ON_A_GPU
        # Each call also pays for every parameter.
        work_per_call = max(work_per_call, 8 * self.cost.fixed)
        self._rows_per_call = max(16, int(work_per_call / self.cost.per_row))
        terms = fused_terms.with_kernels(model, split, inputs, self._known(point), weights)
        self.table, self._edges = _tabulate(terms.columns, split.n_rows)
        with model:
            self._compile(terms, weights, point)
        self._address: int | None = None
        self.work_done = 0.0
        self.centring = centring.identity()

    def _compile(self, terms: fused_terms.Terms, weights: Variable, point: Point) -> None:
        position, prior_weight = _vector("position", self.size), _vector("prior_weight", 1)
        batch, count = pt.dvector("batch"), weights.shape[0]

        # Set-up can switch each term off, to study the rest.
        self._switches = {name: pt.dscalar() for name in terms.whole}
        logp = pt.add(0.0, *(self._switches[name] * x.sum() for name, x in terms.whole.items()))
        logp *= prior_weight[0]
        parts = [pt.add(*terms.plain).astype("float64")] if terms.plain else []
        if parts:
            logp += (weights * parts[0]).sum()
        for fused in terms.fused:
            logp, parts = logp + fused.total, [*parts, fused.pointwise]

        outputs = [logp, pt.add(*parts)] if parts else [logp]
        sampled = self._inputs | {name: e.standardised for name, e in self.effects.items()}
        settings = dict.fromkeys(self._switches.values(), np.ones(()))
        if self.effects:
            values = {self._inputs[name]: effect.value for name, effect in self.effects.items()}
            outputs = graph_replace(outputs, values, strict=False)
            outputs[0] += prior_weight[0] * pt.add(*(e.log_jacobian for e in self.effects.values()))
            settings |= {
                v: np.zeros(v.type.shape) for e in self.effects.values() for v in e.settings
            }
        others = {name: v for name, v in self._inputs.items() if name not in self.slices}
        held = graphs.large_constants(outputs)
        # Static lengths spare each part a check of its shape, which Numba is slow to compile.
        unbatched = FrozenInput.like(_vector("unbatched", sum(array.data.size for array in held)))
        self.unbatched, unpacked = _pack({array: array.data for array in held}, unbatched)
        variable = {v: point[name] for name, v in others.items()} | settings
        conditions = _vector("others", sum(np.size(array) for array in variable.values()))
        self._others, unpacked_others = _pack(variable, conditions)
        self._places = _lay_out({v: np.size(array) for v, array in variable.items()})
        self.other_slices = _lay_out({name: np.size(point[name]) for name in others})
        unpacked |= unpacked_others
        for column, start, end in zip(terms.columns, self._edges, self._edges[1:], strict=False):
            flat = batch[int(start) * count : int(end) * count] if terms.columns[1:] else batch
            unpacked[column.batch] = _unpack(flat, column.batch, (count, *column.data.shape[1:]))
        free = {self.names[name]: sampled[name] for name in self.slices}
        # Data become plain inputs first: the rewrites would fold constants into new ones.
        blanks = {variable: variable.type() for variable in held}
        (logp, *pointwise), gradient = differentiate(
            graph_replace(outputs, blanks, strict=False),
            free,
            "Sample it with pm.sample, which can do without.",
        )
        result = pt.concatenate([logp[None], *(g.ravel() for g in gradient), *pointwise])
        unpacked = {blanks.get(variable, variable): new for variable, new in unpacked.items()}
        for name, variable in zip(self.slices, free.values(), strict=True):
            unpacked[variable] = _unpack(position[self.slices[name]], variable, self.shapes[name])
        self._function = compile_graph(
            [position, weights, prior_weight, batch, unbatched, conditions],
            [graph_replace(result, unpacked, strict=False).astype("float64")],
            mode=numba_mode([result]),
            on_unused_input="ignore",
        )

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_address": None}

    @property
    def density(self) -> gradients.Density:
        if self._address is None:
            self._address = _address_of(self._function)
        return gradients.Density(
            self._address,
            self.table,
            self._edges,
            self.unbatched,
            self._others,
            self._rows_per_call,
            self.centring,
        )

    @property
    def pass_work(self) -> float:
        """The work of one gradient on all the data."""
        return self.cost.of(self.n_rows)

    def flatten(self, point: Point) -> np.ndarray:
        return np.concatenate([np.ravel(point[name]) for name in self.slices], dtype=float)

    def unflatten(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        """Split the last axis into the variables."""
        if self.centring.rates.size:
            positions = np.array(positions, order="C")
            centring.to_model(self.centring, positions.reshape(-1, self.size))
        arrays = {
            name: positions[..., where]
            .reshape(positions.shape[:-1] + self.shapes[name])
            .astype(self.dtypes[name], copy=False)
            for name, where in self.slices.items()
        }
        settings = [self._setting(v) for effect in self.effects.values() for v in effect.settings]
        if not any(setting.any() for setting in settings):
            return arrays
        values = {name: np.empty_like(arrays[name]) for name in self.effects}
        for index in np.ndindex(positions.shape[:-1]):
            found = self._effect_values(*(array[index] for array in arrays.values()), *settings)
            for array, value in zip(values.values(), found, strict=True):
                array[index] = value
        return arrays | values

    @cached_property
    def _effect_values(self) -> Callable[..., list[np.ndarray]]:
        effects = self.effects
        sampled = [
            effects[n].standardised if n in effects else self._inputs[n] for n in self.slices
        ]
        settings = [variable for effect in effects.values() for variable in effect.settings]
        return compile_for_any_data([*sampled, *settings], [e.value for e in effects.values()])

    def _setting(self, variable: Variable) -> np.ndarray:
        return self._others[self._places[variable]].reshape(variable.type.shape)

    def standardise(self, name: str, precision: np.ndarray, pull: np.ndarray) -> None:
        """From now on, positions hold this one of `effects` in units of its conditional sd."""
        for variable, value in zip(self.effects[name].settings, (1, precision, pull), strict=True):
            self._others[self._places[variable]] = value

    @contextmanager
    def without(self, terms: Collection[str]) -> Iterator[None]:
        """Leave these terms out of the log density, unless they are batched."""
        places = [self._places[v].start for name, v in self._switches.items() if name in terms]
        self._others[places] = 0
        try:
            yield
        finally:
            self._others[places] = 1

    def condition_on(self, point: Point) -> None:
        """Take the values of the variables that other samplers update."""
        for name, where in self.other_slices.items():
            self._others[where] = np.ravel(point[name])

    def others(self) -> dict[str, np.ndarray]:
        """The values last given to `condition_on`."""
        return {
            name: self._others[where].reshape(self._inputs[name].type.shape).copy()
            for name, where in self.other_slices.items()
        }

    def evaluate(
        self,
        position: np.ndarray,
        rows: np.ndarray | None = None,
        weights: np.ndarray | float = 1.0,
        prior_weight: float = 1.0,
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The log density, its gradient and each row's log-likelihood; by default of all rows."""
        rows = self.all_rows if rows is None else rows
        total, pointwise = np.zeros((1, self.size + 1)), np.empty(rows.size)
        position, weights = np.array([position], float), np.full(rows.size, weights, float)
        gradients.evaluate(self.density, position, rows, weights, prior_weight, total, pointwise)
        self.work_done += self.cost.of(rows.size)
        return total[0, 0], total[0, 1:], pointwise

    def evaluate_many(
        self, positions: np.ndarray, rows: np.ndarray, weights: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log densities and gradients. Each chunk of rows serves many while it is in the cache."""
        totals, pointwise = np.zeros((len(positions), self.size + 1)), np.empty(rows.size)
        positions = np.array(positions, float, order="C")
        weights = np.full(rows.size, weights, float)
        for first in range(0, len(positions), _POSITIONS_PER_CALL):
            at = slice(first, first + _POSITIONS_PER_CALL)
            gradients.evaluate(
                self.density, positions[at], rows, weights, 1.0, totals[at], pointwise
            )
        self.work_done += len(positions) * self.cost.of(rows.size)
        return totals[:, 0], totals[:, 1:]

    def exact_gradients(self, positions: np.ndarray) -> np.ndarray:
        """On all rows; NaN outside the support."""
        logps, found = self.evaluate_many(positions, self.all_rows)
        return np.where(np.isfinite(logps)[:, np.newaxis], found, np.nan)

    def is_finite_at(self, position: np.ndarray) -> bool:
        logp, gradient, _ = self.evaluate(position)
        return bool(np.isfinite(logp) and np.isfinite(gradient).all())

    def check_start(self, position: np.ndarray) -> None:
        if not self.is_finite_at(position):
            raise SamplingError(
                f"At the initial point, {self.blame(position)}. Check the data for missing or "
                "impossible values, or pass other initial values."
            )

    def blame(self, position: np.ndarray) -> str:
        """Say which variables are at fault at a position where a chain failed."""
        if not np.isfinite(position).all():
            return f"{self._owners(~np.isfinite(position))} is not finite"
        logp, gradient, _ = self.evaluate(position)
        if not np.isfinite(logp):
            point = self.unflatten(position) | self.others()
            return self._failing_terms(self._known(point) | self._minibatches)
        if not np.isfinite(gradient).all():
            return f"the gradient for {self._owners(~np.isfinite(gradient))} is not finite"
        size = np.abs(gradient)
        return f"the gradient for {self._owners(size >= size.max() / 1e3)} has blown up"

    def _failing_terms(self, known: graphs.Values) -> str:
        def fails(term: Variable) -> bool:
            try:
                return not np.isfinite(graphs.evaluate(term, known)).all()
            except (ValueError, AssertionError):  # a parameter check
                return True

        failing = [name for name, term in self._terms.items() if fails(term)] or [
            # Only a sample of a pm.Minibatch's rows was looked at.
            name
            for name, term in self._terms.items()
            if not self._minibatches or self._minibatches.keys() & ancestors([term])
        ]
        sources = set(ancestors([self._terms[name] for name in failing]))
        parents = [v.name for v in self._inputs.values() if v in sources and v.name not in failing]
        depends = f", which depends on {listed(parents)}," if parents else ""
        return f"the log density of {listed(failing)}{depends} is not finite"

    def _owners(self, mask: np.ndarray) -> str:
        return listed([self.names[n] for n, where in self.slices.items() if mask[where].any()])

    def _known(self, point: Point) -> graphs.Values:
        return {v: np.asarray(point[name], v.dtype) for name, v in self._inputs.items()}


def _check_variables(values: Sequence[Variable], names: Mapping[str, str]) -> None:
    if not values:
        raise InputError("The model has no free variables to sample.")
    if discrete := [names[v.name] for v in values if not v.dtype.startswith("float")]:
        raise InputError(
            f"{listed(discrete)} is discrete, and gradients cannot sample it. Marginalise it, or "
            "use pm.sample(step=bo.SGLD([the continuous variables]))."
        )


def _check_deterministic(terms: Mapping[str, Variable]) -> None:
    for name, term in terms.items():
        if any(isinstance(source.type, RandomType) for source in ancestors([term])):
            raise InputError(
                f"The log density of '{name}' is itself random. Register each random variable "
                "that it uses in the model, or choose a sampler made for simulators."
            )


def _lay_out[Key](sizes: Mapping[Key, int]) -> dict[Key, slice]:
    ends = np.cumsum([0, *sizes.values()]).tolist()
    return {key: slice(*ends[i : i + 2]) for i, key in enumerate(sizes)}


def _vector(name: str, length: int) -> Variable:
    return pt.tensor(name, dtype="float64", shape=(length,))


def _pack(
    arrays: Mapping[Variable, np.ndarray], flat: Variable
) -> tuple[np.ndarray, dict[Variable, Variable]]:
    """The arrays end to end, and how to get each back from the variable that stands for that."""
    places = _lay_out({variable: np.size(array) for variable, array in arrays.items()})
    packed = np.concatenate([np.empty(0), *map(np.ravel, arrays.values())])
    return packed, {v: _unpack(flat[where], v, np.shape(arrays[v])) for v, where in places.items()}


def _unpack(flat: Variable, like: Variable, shape: Sequence[int | Variable]) -> Variable:
    return like.type.filter_variable(flat.reshape(shape).astype(like.dtype))


def _tabulate(columns: Sequence[Column], n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    edges = np.cumsum([0, *(column.data[0].size for column in columns)])
    table = np.empty((n_rows, edges[-1]))
    for column, start, end in zip(columns, edges, edges[1:], strict=False):
        table[:, start:end] = column.repeated_to(n_rows).reshape(n_rows, -1)
    return table, edges


def _address_of(function: Function) -> int:
    """Where a PyTensor function's machine code starts."""
    dispatcher = dispatcher_of(function)
    # A cacheable graph takes *args. Numba flattens those, so the machine code's are the same.
    _, arguments = dispatcher.fold_argument_types(gradients.MODEL_ARGUMENTS, {})
    dispatcher.compile(arguments)
    compiled = dispatcher.overloads[arguments]
    (result,) = compiled.signature.return_type
    if (result.dtype, result.ndim) != (numba.float64, 1):
        raise TypeError(f"PyTensor compiled the model to return {result}, not a float64 vector.")
    return address_of(compiled)
