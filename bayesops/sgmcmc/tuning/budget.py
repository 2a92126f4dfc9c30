"""Limit set-up to a number of passes over the data, and report its progress."""

from collections.abc import Callable

from bayesops.sgmcmc.target import Target

# It takes the stage, and the fraction of the budget spent.
type Listener = Callable[[str, float], None]

# For each iteration that the user asks for, set-up may spend the lesser of these.
_PASSES_PER_ITERATION, _WORK_PER_ITERATION = 30, 4e6
# Even a short run, or one on huge data, needs a centre and a curvature.
_FEWEST_ITERATIONS, _FEWEST_PASSES = 500, 300


class Budget:
    """A pass is the work of one gradient on all rows. No clock is read, so a seed repeats."""

    def __init__(
        self, target: Target, iterations: int, listener: Listener = lambda stage, fraction: None
    ) -> None:
        """`iterations` counts the draws and tuning iterations of all chains."""
        self._target, self._listener = target, listener
        each = min(_PASSES_PER_ITERATION, _WORK_PER_ITERATION / target.pass_work)
        self.passes = max(_FEWEST_PASSES, round(each * max(iterations, _FEWEST_ITERATIONS)))
        self._work_before = target.work_done
        self._stage = ""

    @property
    def passes_spent(self) -> float:
        return (self._target.work_done - self._work_before) / self._target.pass_work

    @property
    def work_left(self) -> float:
        return max(0.0, self.passes - self.passes_spent) * self._target.pass_work

    def begin(self, stage: str) -> None:
        self._stage = stage
        self.report()

    def report(self) -> None:
        self._listener(self._stage, min(1.0, self.passes_spent / self.passes))

    def charging(self, work: float) -> Callable[[float], None]:
        """A function that charges this work to the budget, as it is told what fraction is done."""
        before = self._target.work_done

        def charge(fraction: float) -> None:
            self._target.work_done = before + fraction * work
            self.report()

        return charge

    def affordable(self, work_each: float, share: float, least: int, most: int) -> int:
        """How many times a task fits in a share of what is left."""
        self.report()
        return max(least, min(most, int(share * self.work_left / work_each)))

    def allowance(self, share: float) -> Callable[[], bool]:
        """A function that is true until this share of what is now left has been spent."""
        end = self._target.work_done + share * self.work_left

        def lasts() -> bool:
            self.report()
            return self._target.work_done < end

        return lasts
