"""Choose the torus in which a grid's covariance matrix is a corner of a circulant one.

The torus is exact for a kernel if none of its eigenvalues is negative. The model's size must be
fixed before sampling, so the torus is tried on draws from the prior of the kernel's parameters.
"""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance
from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Constant
from pytensor.graph.traversal import graph_inputs, truncated_graph_inputs
from pytensor.graph.utils import MissingInputError
from pytensor.tensor import TensorVariable
from scipy import fft, special

from bayesops.distributions.grid_gp.grid import Grid, Shape
from bayesops.distributions.grid_gp.kernels import covariance_at, periods_of
from bayesops.ops.field.op import Eigenvalues

TOLERANCE = 1e-9  # the largest error of a covariance, as a share of the variance
# The shares of the prior for which a torus may be inexact: if it is small, and otherwise.
_RARELY, _SELDOM = 0.001, 0.01
_SMALL_CELLS = 2**14  # up to here a larger torus costs little, so it is held to the stricter share
# Where the search ends. A fixed kernel's torus may be larger: its eigenvalues are found only once.
_MOST_CELLS = {"random": 2**18, "fixed": 2**22}
INTERPRETED = Mode(linker="py", optimizer=None)


def in_three_axes(shape: Shape) -> Shape:
    return (1,) * (3 - len(shape)) + shape


def is_exact[T: (np.ndarray, TensorVariable)](eigenvalues: T, variance: T, torus: Shape) -> T:
    """Whether raising the negative eigenvalues to zero would leave every covariance as it is.

    A covariance moves by at most their mean over the torus. Each given one stands for up to two
    along an axis.
    """
    images = math.prod(min(length, 2) for length in torus)
    shortfall = (abs(eigenvalues) - eigenvalues).sum() * (0.5 * images / math.prod(torus))
    return shortfall <= TOLERANCE * variance


def _holds(torus: Shape, covariance: np.ndarray) -> bool:
    op = Eigenvalues(device="cpu", torus=in_three_axes(torus))
    (eigenvalues,) = op.run(np.array(covariance, ndmin=3))
    return bool(is_exact(eigenvalues, covariance.flat[0], torus))


def _is_random(variables: Sequence[TensorVariable]) -> bool:
    return any(isinstance(root.type, pt.random.type.RandomType) for root in graph_inputs(variables))


class Embedder:
    """The tori that could hold a kernel's covariance on a grid."""

    def __init__(self, kernel: BaseCovariance, grid: Grid) -> None:
        self.kernel, self.grid = kernel, grid
        self._samples = _KernelSamples(kernel, len(grid.shape))
        # For each axis along which the kernel repeats: the cells after which it does, or else 1.
        self._cycles: dict[int, int] = {}
        for axis, period in periods_of(kernel, range(len(grid.shape))):
            cells = grid.cycle(axis, period) or 1
            self._cycles[axis] = math.lcm(self._cycles.get(axis, 1), cells)
        if self._samples.draw(count=1):
            self._samples.check_evenness(grid)

    @property
    def is_fixed(self) -> bool:
        """Whether the kernel's parameters can never change."""
        return self._samples.is_fixed

    def holds_at_any_parameters(self, torus: Shape, terms: Sequence[TensorVariable]) -> bool:
        """Whether only the factors of these covariances are random, and the torus holds each."""
        half = [length // 2 + 1 for length in torus]
        return not self._samples.is_random or all(
            not _is_random([term])
            and _holds(torus, np.broadcast_to(term.eval(mode=INTERPRETED), half))
            for term in terms
        )

    def exact_within(self, most_cells: float) -> Shape | None:
        """For a fixed kernel, the smallest exact torus, if it has no more cells than that."""
        least_cells = math.prod(self._padded([0.0] * len(self.grid.shape)))
        for torus in self._growing_tori(least_cells):
            if math.prod(torus) > most_cells:
                break
            if not self._inexact_share(torus, stop_above=0):
                return torus
        return None

    def lags(self, torus: Shape) -> list[np.ndarray]:
        """Along each axis, the distance at which the kernel is read for lags 0 to m // 2.

        Lags beyond the grid may have any covariance. Read at their true distance, the kernel has
        a kink where it meets its mirror image, which makes eigenvalues negative. So the distance
        slows smoothly to a halt there, unless that would break a periodic kernel's rhythm.
        """
        distances = []
        for axis, (cells, length) in enumerate(zip(self.grid.shape, torus, strict=True)):
            lags = np.arange(length // 2 + 1.0)
            if len(lags) > cells and axis not in self._cycles:
                remaining = (length / 2 - (lags[cells:] - 0.5)) / (length / 2 - (cells - 1))
                lags[cells:] = cells - 1 + np.cumsum(special.erf(4.2 * remaining))  # from 1 - 3e-9
            distances.append(lags * self.grid.spacing[axis])
        return distances

    def choose(self, given: Shape | None) -> Shape:
        """Pad until the torus is exact, or check the given one."""
        if not self._samples.draw(count=int(np.clip(3e7 / math.prod(self.grid.shape), 100, 1000))):
            if given:
                return given
            raise ValueError(
                "GridGP sizes its embedding on draws from the priors of the kernel's parameters, "
                "and cannot draw these. Give them proper priors, or pass embedding_shape."
            )
        least_cells = math.prod(self._padded([0.0] * len(self.grid.shape)))
        for torus in [given] if given else self._growing_tori(least_cells):
            is_small = math.prod(torus) <= max(_SMALL_CELLS, 2 * least_cells)
            allowed = _RARELY if is_small else _SELDOM
            if self._inexact_share(torus, stop_above=allowed) <= allowed:
                return torus
        self._report(torus, self._inexact_share(torus, stop_above=0.5))
        return torus

    def _padded(self, padding: Sequence[float]) -> Shape:
        lengths = []
        for axis, cells in enumerate(self.grid.shape):
            cycle, least = self._cycles.get(axis, 1), 2 * (cells - 1) + padding[axis]
            step = math.lcm(cycle, 2)
            fast = step * fft.next_fast_len(max(math.ceil(least / step), 1), real=True)
            lengths.append(fast if cells > 1 else 1)
        return tuple(lengths)

    def _growing_tori(self, least_cells: int) -> Iterator[Shape]:
        """Each axis is padded by the same number of its own correlation lengths."""
        kind = "random" if self._samples.is_random else "fixed"
        most_cells = max(_MOST_CELLS[kind], 4 * least_cells)
        reaches = self._samples.correlation_lengths(self.grid.spacing)
        multiples = [0.0, *np.geomspace(1e-3, 1e4, 100)]
        tori = dict.fromkeys(self._padded(multiple * reaches) for multiple in multiples)
        return itertools.takewhile(lambda torus: math.prod(torus) <= most_cells, tori)

    def _inexact_share(self, torus: Shape, stop_above: float) -> float:
        samples, lags, failures = self._samples, self.lags(torus), 0
        for position in range(len(samples.draws)):
            if not _holds(torus, samples.covariance(lags, samples.draws[position])):
                # The next torus meets this draw first, and so is soon given up if it is too small.
                samples.draws.insert(0, samples.draws.pop(position))
                failures += 1
                if failures > stop_above * len(samples.draws):
                    break
        return failures / len(samples.draws)

    def _report(self, torus: Shape, share: float) -> None:
        if self.grid.is_periodic:
            problem = f"On the periodic grid {torus}, the kernel has negative eigenvalues"
            fix = "Use shorter length scales, or periodic=False."
        else:
            problem = f"Embedded in a torus of shape {torus}, the kernel has negative eigenvalues"
            fix = "Use shorter length scales, or pass a larger embedding_shape."
            if 1 in self._cycles.values():
                fix = "Fix each period at a whole number of cells, or use pm.gp.Latent."
        if not self._samples.is_random:
            raise ValueError(f"{problem}. {fix}")
        if share > 0.5:
            raise ValueError(f"{problem} for most of its parameters' prior. {fix}")
        if share > _SELDOM:
            message = f"{problem} for {share:.0%} of its parameters' prior, which samplers reject."
            warnings.warn(f"{message} {fix}", stacklevel=5)


class _KernelSamples:
    """The kernel as a NumPy function of its lags, with draws from the prior of its parameters."""

    def __init__(self, kernel: BaseCovariance, ndim: int) -> None:
        lags = [pt.dvector() for _ in range(ndim)]
        covariance = covariance_at(kernel, lags)
        self._parameters = [
            variable
            for variable in truncated_graph_inputs([covariance], lags)
            if variable not in lags and not isinstance(variable, Constant | SharedVariable)
        ]
        self._function = pytensor.function(
            [*lags, *self._parameters], covariance, mode=INTERPRETED, on_unused_input="ignore"
        )
        self.is_random = _is_random(self._parameters)
        self.is_fixed = all(
            isinstance(root, Constant) or root in lags for root in graph_inputs([covariance])
        )
        self.draws: list[Sequence[np.ndarray]] = []

    def draw(self, count: int) -> bool:
        """Whether the parameters could be drawn. The seed is fixed, so a model keeps its size."""
        try:
            sample = pm.compile([], self._parameters, random_seed=0, mode=INTERPRETED)
            self.draws = [sample() for _ in range(count if self.is_random else 1)]
        except (NotImplementedError, MissingInputError):
            return False
        return True

    def covariance(self, lags: Sequence[np.ndarray], draw: Sequence[np.ndarray]) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._function(*lags, *draw)

    def correlation_lengths(self, spacing: Sequence[float]) -> np.ndarray:
        """For each axis, the cells within which a typical draw's covariance makes half its fall."""
        cells, lengths = np.geomspace(1e-2, 1e7, 200), []
        for draw, axis in itertools.product(self.draws[:20], range(len(spacing))):
            lags = [cells * step if a == axis else np.zeros(1) for a, step in enumerate(spacing)]
            along_axis = self.covariance(lags, draw).ravel()
            fall = along_axis[0] - along_axis
            lengths.append(cells[np.argmax(fall >= fall.max() / 2)])
        return np.median(np.reshape(lengths, (-1, len(spacing))), axis=0)

    def check_evenness(self, grid: Grid) -> None:
        """A kernel of the user's own might be rotated against the axes."""
        cells = np.array([-9.0, -3, -1, 1, 3, 9])
        table = self.covariance([cells * step for step in grid.spacing], self.draws[0])
        if not np.isfinite(table).all():
            raise ValueError("The kernel's values are not finite. Check its parameters.")
        if not all(np.allclose(table, np.flip(table, axis), atol=0) for axis in range(table.ndim)):
            raise ValueError(
                "GridGP needs a kernel that is the same when any one axis is reversed. For a "
                "rotated one, pass its covariance on a torus to CirculantNormal."
            )
