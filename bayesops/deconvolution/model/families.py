"""The families of the priors, in NumPy. Names and parameters are those of PyMC's distributions.

A density is that of the unconstrained value, which PyMC samples: the logarithm of a positive
variable, or the logit of a fraction. It includes that change's Jacobian, and omits constants. The
mode, the rough sd and the draws are of that value too.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, polygamma

type Parameter = float | np.ndarray  # an array differs between cohorts, and a float does not


@dataclass(frozen=True)
class Normal:
    mu: Parameter = 0.0
    sigma: Parameter = 1.0

    def constrain(self, value: np.ndarray) -> np.ndarray:
        return value

    def log_density(self, value: np.ndarray) -> np.ndarray:
        return -(((value - self.mu) / self.sigma) ** 2) / 2

    def gradient(self, value: np.ndarray) -> np.ndarray:
        return (self.mu - value) / self.sigma**2

    def mode_and_sd(self) -> tuple[Parameter, Parameter]:
        return self.mu, self.sigma

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.normal(self.mu, self.sigma, shape)


@dataclass(frozen=True)
class LogNormal(Normal):
    def constrain(self, value: np.ndarray) -> np.ndarray:
        return np.exp(value)


@dataclass(frozen=True)
class StudentT:
    nu: Parameter
    mu: Parameter = 0.0
    sigma: Parameter = 1.0

    def constrain(self, value: np.ndarray) -> np.ndarray:
        return value

    def log_density(self, value: np.ndarray) -> np.ndarray:
        return -(self.nu + 1) / 2 * np.log1p(((value - self.mu) / self.sigma) ** 2 / self.nu)

    def gradient(self, value: np.ndarray) -> np.ndarray:
        return (self.mu - value) * self.precision(value)

    def precision(self, value: np.ndarray) -> np.ndarray:
        """The weight in reweighted least squares. Unlike the curvature, it is positive."""
        return (self.nu + 1) / (self.nu * self.sigma**2 + (value - self.mu) ** 2)

    def mode_and_sd(self) -> tuple[Parameter, Parameter]:
        return self.mu, self.sigma

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return self.mu + self.sigma * rng.standard_t(self.nu, shape)


@dataclass(frozen=True)
class Exponential:
    lam: np.ndarray

    def constrain(self, value: np.ndarray) -> np.ndarray:
        return np.exp(value)

    def log_density(self, value: np.ndarray) -> np.ndarray:
        return value - self.lam * np.exp(value)

    def gradient(self, value: np.ndarray) -> np.ndarray:
        return 1 - self.lam * np.exp(value)

    def mode_and_sd(self) -> tuple[Parameter, Parameter]:
        return -np.log(self.lam), 1.0

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return np.log(rng.exponential(1 / self.lam, shape))


@dataclass(frozen=True)
class Gamma:
    alpha: np.ndarray
    beta: np.ndarray

    def constrain(self, value: np.ndarray) -> np.ndarray:
        return np.exp(value)

    def log_density(self, value: np.ndarray) -> np.ndarray:
        return self.alpha * value - self.beta * np.exp(value)

    def gradient(self, value: np.ndarray) -> np.ndarray:
        return self.alpha - self.beta * np.exp(value)

    def mode_and_sd(self) -> tuple[Parameter, Parameter]:
        return np.log(self.alpha / self.beta), self.alpha**-0.5

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return np.log(rng.gamma(self.alpha, 1 / self.beta, shape))


@dataclass(frozen=True)
class Beta:
    alpha: np.ndarray
    beta: np.ndarray

    def constrain(self, value: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-value))  # unlike expit, it takes the gradient's complex steps

    def log_density(self, value: np.ndarray) -> np.ndarray:
        return self.alpha * value - (self.alpha + self.beta) * np.logaddexp(0, value)

    def gradient(self, value: np.ndarray) -> np.ndarray:
        return self.alpha - (self.alpha + self.beta) * expit(value)

    def mode_and_sd(self) -> tuple[Parameter, Parameter]:
        variance = polygamma(1, self.alpha) + polygamma(1, self.beta)
        return np.log(self.alpha / self.beta), np.sqrt(variance)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return logit(rng.beta(self.alpha, self.beta, shape))


type Family = Normal | StudentT | Beta | Exponential | Gamma
