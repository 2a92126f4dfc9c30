"""NUTS on the whitened posterior, in segments, until the proportions have converged.

The integrator follows the standard normal exactly, and takes steps only for what is left of the
density (split Hamiltonian Monte Carlo). A standard normal's trajectories turn back after a time
of pi, so the tree is not grown beyond that: draws then lie about a quarter turn apart, where both
their values and their squares are least correlated.

A segment depends only on its seed, its start and settings that all chains share. So the result
is the same on any number of cores, and on a cluster.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr
from scipy.special import erfcinv

from bayesops import set_num_threads
from bayesops._toolkit import Advance, num_threads
from bayesops.deconvolution.inference import cluster
from bayesops.deconvolution.inference.posterior.bijections import Affine
from bayesops.deconvolution.inference.posterior.compiled import CompiledDensity
from bayesops.deconvolution.inference.posterior.convergence import Monitor
from bayesops.deconvolution.inference.posterior.draws import Recorder
from bayesops.deconvolution.inference.posterior.nuts_kernel import STATS, Segment, run_segment
from bayesops.deconvolution.inference.posterior.whitening import Whitening
from bayesops.deconvolution.inference.posterior.whitening_kernel import log_density
from bayesops.deconvolution.inputs.design import Design
from bayesops.deconvolution.model.density import Values
from bayesops.deconvolution.options import Settings

if TYPE_CHECKING:
    from distributed import Client

_MOST_DRAWS = 1000  # as in pm.sample
_TUNE = 100  # few, since the whitening leaves little but the step size to tune
_TUNE_IF_EXTENDED = 300  # it knows less of added variables
# Chains are in trouble if they diverge, or if this many draws suggest that so many are needed.
_JUDGED_AFTER, _TOO_MANY_DRAWS = 300, 3500
_MOST_RESTARTS, _MOST_TUNING = 2, 1400  # bound the wait for a model that shorter steps do not mend
_MOST_STARTS = 100  # tries for a starting point that an extension allows
_FEWEST_DRAWS = 100  # R-hat and ESS mean little on shorter chains
_USUAL_DRAWS = 250  # a first guess, for the progress bar
_SEGMENT_LENGTH = 25  # draws between checks of convergence
_TUNING_SEGMENT_LENGTH = 10  # the step size can only change between segments
_FIRST_STEP = 0.4  # eight of these make a trajectory
_SHORTEST_TIME, _LONGEST_TIME = 2.4, 3.4  # of a trajectory: about pi
_GREATEST_DEPTH = 10  # as in pm.sample
_REFITS = (0.4, 0.7)  # parts of the warm-up; the rest tunes the step size to the last refit
# Rescale only from enough draws, and only what is off by more than their noise.
_FEWEST_TO_REFIT, _MISFIT_RATIO = 60, 1.4
_THINNING = 5  # of the draws that are kept for a restart, to bound the memory


class Trajectory(NamedTuple):
    step_size: float
    depth: int

    @classmethod
    def within(cls, longest_step: float) -> "Trajectory":
        """The fewest steps that last about pi. Three long ones serve only a near-perfect normal."""
        fewest = 2 if longest_step > 1 else 3
        depth = min(
            max(math.ceil(math.log2(_SHORTEST_TIME / longest_step)), fewest), _GREATEST_DEPTH
        )
        return cls(min(longest_step, _LONGEST_TIME / 2**depth), depth)

    def halved(self) -> "Trajectory":
        """As long, in steps of half the size."""
        return Trajectory(self.step_size / 2, min(self.depth + 1, _GREATEST_DEPTH))


def _default_target_accept(design: Design) -> float:
    """Anchors leave a curved ridge between the variables of the scale, which wants short steps."""
    return 0.9 if design.has_anchors else 0.7


def _step_for(target_accept: float, step_size: float, acceptance: float) -> float:
    """Energy errors grow as the step's square, so the acceptance rate is erfc(c * step^2)."""
    return step_size * math.sqrt(erfcinv(target_accept) / erfcinv(np.clip(acceptance, 0.01, 0.995)))


class _Job(NamedTuple):
    """One segment of one chain."""

    density: CompiledDensity
    whitening: Whitening
    trajectory: Trajectory
    length: int
    start: np.ndarray
    seed: int
    is_first: bool

    def run(self, stop: np.ndarray | None = None) -> Segment:
        start, rng = self.start, np.random.default_rng(self.seed)
        # An extension may rule some starting points out.
        for _ in range(_MOST_STARTS if self.is_first else 0):
            if np.isfinite(self.whitening.log_density(self.density, start)[0]):
                break
            start = rng.normal(size=len(start))
        posterior = self.density.whitened(self.whitening)
        stop = np.zeros(1, bool) if stop is None else stop
        return run_segment(log_density, posterior, start, rng, self.length, *self.trajectory, stop)


type _Runner = Callable[[list[_Job]], list[Segment]]


class _Chains:
    """Where each chain stands, and the means to advance them all."""

    def __init__(
        self, density: CompiledDensity, whitening: Whitening, settings: Settings, run: _Runner
    ) -> None:
        self.whitening, self._density, self._run = whitening, density, run
        self._seeds = [np.random.default_rng([settings.seed, 1, n]) for n in range(settings.chains)]
        self._positions = [rng.normal(size=whitening.layout.size) for rng in self._seeds]
        self._is_new = True

    def advance(self, trajectory: Trajectory, length: int) -> list[Segment]:
        shared = self._density, self.whitening, trajectory, length
        starts = zip(self._positions, self._seeds, strict=True)
        segments = self._run(
            [_Job(*shared, start, int(rng.integers(2**63)), self._is_new) for start, rng in starts]
        )
        self._positions, self._is_new = [segment.draws[-1] for segment in segments], False
        return segments

    def refit(self, segments: list[Segment]) -> None:
        """Shift and scale the coordinates that the draws show to be clearly off.

        Log profiles stay: their rare trips into the prior's tail would be taken for the rule.
        """
        draws = np.concatenate([segment.draws for segment in segments])
        gradients = np.concatenate([segment.gradients for segment in segments])
        if len(draws) < _FEWEST_TO_REFIT or not draws.std(axis=0).all():
            return
        scale = np.sqrt(draws.std(axis=0) / np.maximum(gradients.std(axis=0), 1e-3))
        is_off = np.abs(np.log(scale)) > np.log(_MISFIT_RATIO) / 2
        is_off &= np.abs(np.log(np.sqrt((draws**2).mean(axis=0)))) > np.log(_MISFIT_RATIO)
        is_off[self.whitening.layout.slices["log_profile"]] = False
        shift, scale = draws.mean(axis=0) * is_off, np.where(is_off, scale, 1.0)
        old = self.whitening.adapted
        adapted = Affine(old.shift + old.scale * shift, old.scale * scale)
        self.whitening = replace(self.whitening, adapted=adapted)
        self._positions = [(position - shift) / scale for position in self._positions]


@contextmanager
def _runner(client: "Client | None", settings: Settings) -> Iterator[_Runner]:
    if client is not None:
        yield lambda jobs: list(cluster.ordered_map(client, _Job.run, [(job,) for job in jobs]))
        return
    stop = np.zeros(1, bool)
    # Chains come first; cores beyond one for each go to the kernels.
    earlier = set_num_threads(max(settings.threads // settings.chains, num_threads()))
    with ThreadPoolExecutor(settings.threads) as pool:
        try:
            yield lambda jobs: list(pool.map(lambda job: job.run(stop), jobs))
        finally:
            stop[0] = True  # after an error or Ctrl-C, the other chains end at their next step
            set_num_threads(earlier)


def _warm_up(
    chains: _Chains, tune: int, target_accept: float, advance: Callable[[int], None]
) -> Trajectory:
    """Adapt one step size to all chains, by stochastic approximation."""
    longest_step, since_refit, refits = _FIRST_STEP, [], [tune * at for at in _REFITS]
    for number, done in enumerate(range(0, tune, _TUNING_SEGMENT_LENGTH)):
        trajectory, length = (
            Trajectory.within(longest_step),
            min(_TUNING_SEGMENT_LENGTH, tune - done),
        )
        segments = chains.advance(trajectory, length)
        acceptance = float(np.mean([segment.acceptance for segment in segments]))
        proposal = _step_for(target_accept, trajectory.step_size, acceptance)
        # A step that fails outright is cut at once. Otherwise the estimates are averaged.
        gain = 1.0 if acceptance < target_accept / 2 else (number + 1) ** -0.6
        longest_step *= (proposal / longest_step) ** gain
        since_refit += segments
        if refits and done + length >= refits[0]:
            chains.refit(since_refit)
            since_refit, refits = [], refits[1:]
        advance(done + length)
    return Trajectory.within(longest_step)


class _Draws:
    """What the chains have drawn since their warm-up."""

    def __init__(self, recorder: Recorder, settings: Settings) -> None:
        self._recorder, self._rng = recorder, np.random.default_rng([settings.seed, 2])
        self._batches: list[list[Values]] = [[] for _ in range(settings.chains)]
        self._stats: list[list[dict[str, np.ndarray]]] = [[] for _ in range(settings.chains)]
        self._monitors: dict[str, Monitor] = {}
        self.length, self.diverged = 0, False
        self.thinned: list[Segment] = []  # whitened, in case the chains must start again

    def add(self, segments: list[Segment], whitening: Whitening) -> None:
        for batches, stats, segment in zip(self._batches, self._stats, segments, strict=True):
            batches.append(self._recorder.variables(whitening, segment.draws, self._rng))
            stats.append(segment.stats)
            few = {
                name: getattr(segment, name)[::_THINNING].copy() for name in ("draws", "gradients")
            }
            self.thinned.append(segment._replace(**few))
            self.diverged |= bool(segment.stats["diverging"].any())
        self.length += len(segments[0].draws)

    def needed(self) -> float:
        """About how many draws a chain needs, for the proportions and any added variables."""
        if self.length < _FEWEST_DRAWS:
            return _USUAL_DRAWS

        shortfalls, chains = [], len(self._batches)
        for name in ("proportion", *self._recorder.added):
            draws = np.concatenate([batch[name] for chain in self._batches for batch in chain])
            draws = draws.reshape(chains, self.length, -1)
            monitor = self._monitors.setdefault(name, Monitor(draws.shape[2], chains))
            shortfalls.append(monitor.shortfall(draws))
        return self.length * max(shortfalls)

    def to_datatree(self) -> xr.DataTree:
        posterior, axes = self._recorder.dataset(self._batches), ("chain", "draw")
        columns = {
            name: (axes, [np.concatenate([part[name] for part in chain]) for chain in self._stats])
            for name in STATS
        }
        sample_stats = xr.Dataset(columns, {axis: posterior[axis] for axis in axes})
        return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": sample_stats})


def sample(
    density: CompiledDensity,
    whitening: Whitening,
    recorder: Recorder,
    settings: Settings,
    client: "Client | None",
    advance: Advance,
) -> tuple[xr.DataTree, dict[str, float]]:
    """The draws, and the tuning that was used.

    Where the lengths are left to it, chains in trouble are rescaled and start again with steps of
    half the size. Their draws so far count as tuning. `advance` gets each chain's iterations, and
    an estimate of their total.
    """
    tune = settings.tune or (_TUNE_IF_EXTENDED if recorder.extension else _TUNE)
    target_accept = settings.target_accept or _default_target_accept(recorder.specification.design)
    most, needed = settings.draws or _MOST_DRAWS, float(settings.draws or _USUAL_DRAWS)
    restarts = _MOST_RESTARTS if settings.draws is None and settings.tune is None else 0
    with _runner(client, settings) as run:
        chains, draws = _Chains(density, whitening, settings, run), _Draws(recorder, settings)
        total = tune + round(needed)
        trajectory = _warm_up(chains, tune, target_accept, lambda done: advance(done, total))
        while draws.length < min(needed, most):
            segments = chains.advance(trajectory, min(_SEGMENT_LENGTH, most - draws.length))
            draws.add(segments, chains.whitening)
            if settings.draws is None:
                needed = draws.needed()
            is_too_slow = draws.length >= _JUDGED_AFTER and needed > _TOO_MANY_DRAWS
            if restarts and (draws.diverged or is_too_slow) and tune + draws.length <= _MOST_TUNING:
                chains.refit(draws.thinned)
                trajectory, restarts, tune = trajectory.halved(), restarts - 1, tune + draws.length
                draws, needed = _Draws(recorder, settings), _USUAL_DRAWS
            advance(tune + draws.length, tune + math.ceil(min(needed, most)))
    return draws.to_datatree(), {"tune": tune, "target_accept": target_accept}
