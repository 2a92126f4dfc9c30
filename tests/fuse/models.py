"""Small regressions: each likelihood takes any of the predictors."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

ROWS = 8000


def simulate(rows=ROWS, seed=0):
    rng = np.random.default_rng(seed)
    return SimpleNamespace(
        rows=rows,
        X=rng.normal(size=(rows, 3)) / 2,
        x=rng.normal(size=rows) / 2,
        flag=rng.random(rows) < 0.4,
        group=rng.integers(7, size=rows),
        item=rng.integers(11, size=rows),
        real=rng.normal(size=rows),
        positive=rng.gamma(2, size=rows),
        share=rng.beta(2, 3, size=rows),
        count=rng.poisson(1.5, size=rows),
        level=rng.integers(4, size=rows),
    )


def linear(d):
    return d.X @ pm.Normal("beta", shape=3) + pm.Normal("intercept")


def intercepts(d):
    effects = pm.HalfNormal("tau") * pm.Normal("z", shape=7)
    return linear(d) + effects[d.group] + pm.ZeroSumNormal("by_item", shape=11)[d.item]


def slopes(d):
    effects = pm.Normal("effects", shape=(7, 2))
    return effects[d.group, 0] + effects[d.group, 1] * d.x


def slopes_by_row(d):
    return (d.X * pm.Normal("slopes", shape=(7, 3))[d.group]).sum(axis=1)


def factors(d):
    left, right = pm.Normal("U", shape=(7, 3)), pm.Normal("V", shape=(11, 3))
    return (left[d.group] * right[d.item]).sum(-1) / 2


def item_response(d):
    ability, difficulty = pm.Normal("ability", shape=7), pm.Normal("difficulty", shape=11)
    return pm.LogNormal("sharpness", shape=11)[d.item] * (ability[d.group] - difficulty[d.item]) / 3


def repeated_rows(d):
    return pm.Normal("by_group", shape=7)[d.group] + pm.Normal("treatment") * d.flag


def nonlinear(d):
    wave = pt.sin(pm.Normal("frequency", 1) * d.x) * pt.tanh(pm.Normal("gain", 1) * d.X[:, 0])
    return pt.switch(d.x > pm.Normal("knot", 0, 0.1), wave, pt.maximum(wave, -0.1) ** 2)


PREDICTORS = (
    *(linear, intercepts, slopes, slopes_by_row),
    *(factors, item_response, repeated_rows, nonlinear),
)


def scale():
    return pm.HalfNormal("scale")


def cutpoints():
    return pm.Normal("cuts", [-1, 0, 1], transform=pm.distributions.transforms.ordered)


def gumbel_logp(value, mu, beta):
    z = (value - mu) / beta
    return -z - pt.exp(-z) - pt.log(beta)


def censored(dist, values, lower, upper):
    return pm.Censored("y", dist, lower, upper, observed=np.clip(values, lower, upper))


exp, sigmoid = pt.exp, pt.sigmoid
LIKELIHOODS = {
    "normal": lambda eta, d: pm.Normal("y", eta, scale(), observed=d.real),
    "normal, varying scale": lambda eta, d: pm.Normal("y", eta, exp(eta / 2), observed=d.real),
    "student": lambda eta, d: pm.StudentT(
        "y", nu=pm.Gamma("nu", 2, 0.1), mu=eta, sigma=scale(), observed=d.real
    ),
    "logit": lambda eta, d: pm.Bernoulli("y", logit_p=eta, observed=d.count > 1),
    "probit": lambda eta, d: pm.Bernoulli("y", pm.math.invprobit(eta), observed=d.count > 1),
    "cloglog": lambda eta, d: pm.Bernoulli("y", 1 - exp(-exp(eta)), observed=d.count > 1),
    "cauchit": lambda eta, d: pm.Bernoulli("y", 0.5 + pt.arctan(eta) / np.pi, observed=d.flag),
    "binomial": lambda eta, d: pm.Binomial("y", d.count + d.level, sigmoid(eta), observed=d.count),
    "beta-binomial": lambda eta, d: pm.BetaBinomial(
        "y", n=d.count + d.level, alpha=exp(eta), beta=scale(), observed=d.count
    ),
    "poisson": lambda eta, d: pm.Poisson("y", exp(eta), observed=d.count),
    "poisson, exposure": lambda eta, d: pm.Poisson(
        "y", d.positive * pt.softplus(eta), observed=d.count
    ),
    "negative binomial": lambda eta, d: pm.NegativeBinomial(
        "y", mu=exp(eta), alpha=scale(), observed=d.count
    ),
    "gamma": lambda eta, d: pm.Gamma("y", mu=exp(eta), sigma=scale(), observed=d.positive),
    "beta": lambda eta, d: pm.Beta("y", mu=sigmoid(eta), nu=scale(), observed=d.share),
    "log-normal": lambda eta, d: pm.LogNormal("y", eta, scale(), observed=d.positive),
    "weibull": lambda eta, d: pm.Weibull("y", scale(), exp(eta), observed=d.positive),
    "laplace": lambda eta, d: pm.Laplace("y", eta, scale(), observed=d.real),
    "skew normal": lambda eta, d: pm.SkewNormal(
        "y", alpha=pm.Normal("skew"), mu=eta, sigma=scale(), observed=d.real
    ),
    "ordered logistic": lambda eta, d: pm.OrderedLogistic(
        "y", eta=eta, cutpoints=cutpoints(), observed=d.level
    ),
    "ordered probit": lambda eta, d: pm.OrderedProbit(
        "y", eta=eta, cutpoints=cutpoints(), observed=d.level
    ),
    "categorical": lambda eta, d: pm.Categorical(
        "y",
        logit_p=eta[:, None] * [0, 1, -1, 2] + d.X @ pm.Normal("B", shape=(3, 4)),
        observed=d.level,
    ),
    "multinomial": lambda eta, d: pm.Multinomial(
        "y",
        d.count + d.level,
        pt.special.softmax(pt.stack([eta, pt.zeros_like(eta)], axis=1), axis=1),
        observed=np.column_stack([d.count, d.level]),
    ),
    "zero-inflated poisson": lambda eta, d: pm.ZeroInflatedPoisson(
        "y", psi=pm.Beta("psi", 2, 2), mu=exp(eta), observed=d.count
    ),
    "zero-inflated negative binomial": lambda eta, d: pm.ZeroInflatedNegativeBinomial(
        "y", psi=sigmoid(1 - eta), mu=exp(eta), alpha=scale(), observed=d.count
    ),
    "hurdle gamma": lambda eta, d: pm.HurdleGamma(
        "y", psi=sigmoid(eta), alpha=scale(), beta=exp(-eta), observed=d.positive * d.flag
    ),
    "normal mixture": lambda eta, d: pm.NormalMixture(
        "y", pm.Dirichlet("w", [1, 1]), pt.stack([eta, -eta], axis=1), scale(), observed=d.real
    ),
    "censored normal": lambda eta, d: censored(pm.Normal.dist(eta, scale()), d.real, -1, 1),
    "censored weibull": lambda eta, d: censored(
        pm.Weibull.dist(scale(), exp(eta)), d.positive, None, 3
    ),
    "censored log-normal": lambda eta, d: censored(
        pm.LogNormal.dist(eta, scale()), d.positive, None, np.where(d.flag, 2, np.inf)
    ),
    "truncated normal": lambda eta, d: pm.TruncatedNormal(
        "y", eta, scale(), lower=0, observed=d.positive
    ),
    "custom logp": lambda eta, d: pm.CustomDist(
        "y", eta, scale(), logp=gumbel_logp, observed=d.real
    ),
    "custom dist": lambda eta, d: pm.CustomDist(
        "y", eta, dist=lambda mu, size: exp(pm.Logistic.dist(mu, size=size)), observed=d.positive
    ),
    "weighted potential": lambda eta, d: pm.Potential(
        "y", d.positive * pm.logp(pm.Poisson.dist(exp(eta)), d.count)
    ),
    "summed potential": lambda eta, d: pm.Potential(
        "y", pt.dot(d.share, pt.softplus(-eta)) - 50 * pt.log(exp(eta).sum())
    ),
}


def regression(likelihood, predictor=intercepts, data=None, **options):
    data = data or simulate()
    with pm.Model(**options) as model:
        LIKELIHOODS[likelihood](predictor(data), data)
    return model
