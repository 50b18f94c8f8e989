"""With plenty of data, default priors leave the estimates where maximum likelihood puts them.

The likelihoods are SciPy's, written out here. Only the priors come from the library.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pytest
from bambi.defaults.families import BUILTIN_FAMILIES
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.compat.adapter import family_of
from tests.helpers import evaluate

pytestmark = pytest.mark.filterwarnings("ignore:The intercept is omitted")

GROUPS = 100
COARSE = ("bernoulli", "categorical", "cumulative", "sratio")  # a row tells little, so plenty is more rows
TERMS = "x + d + between(x, gr=g)"
SOFTMAX = ("categorical", "multinomial")
INVERSE = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "inverse": np.reciprocal,
    "inverse_squared": lambda eta: eta**-0.5,
}
PRIORS = {
    "Normal": lambda value, mu, sigma, **_: stats.norm.logpdf(value, mu, sigma),
    "StudentT": lambda value, nu, mu, sigma: stats.t.logpdf(value, nu, mu, sigma),
    "HalfNormal": lambda value, sigma: stats.halfnorm.logpdf(value, 0, sigma),
    "HalfStudentT": lambda value, nu, sigma: stats.t.logpdf(value, nu, 0, sigma),
    "HalfCauchy": lambda value, beta: stats.halfcauchy.logpdf(value, 0, beta),
    "Gamma": lambda value, alpha, beta: stats.gamma.logpdf(value, alpha, 0, 1 / beta),
    "Beta": lambda value, alpha, beta: stats.beta.logpdf(value, alpha, beta),
}


class Discrete:
    """Levels, or counts of them, from a row of probabilities each."""

    def __init__(self, probabilities, trials=1):
        self.p, self.trials = np.maximum(probabilities, 1e-300), trials

    def rvs(self, random_state):
        counts = random_state.multinomial(self.trials, self.p / self.p.sum(axis=1, keepdims=True))
        return counts.argmax(axis=1) if self.trials == 1 else counts

    def logpmf(self, y):
        return np.log(self.p[np.arange(len(y)), y]) if self.trials == 1 else (y * np.log(self.p)).sum(axis=1)


class WithZeros:
    """With probability `psi` a value comes from `base`, and under a hurdle it is then not zero."""

    def __init__(self, base, psi, is_hurdle):
        self.base, self.psi, self.cut = base, psi, base.cdf(0) * is_hurdle

    def rvs(self, random_state):
        values = self.base.ppf(random_state.uniform(self.cut, 1))
        return values * (random_state.random(len(values)) < self.psi)

    def logpmf(self, y):
        at_zero = 1 - self.psi + self.psi * (self.base.cdf(0) - self.cut)
        return np.where(y == 0, np.log(at_zero), log_density(self.base, y) + np.log(self.psi / (1 - self.cut)))


class DirichletCounts:
    def __init__(self, a):
        self.a = a

    def rvs(self, random_state):
        shares = random_state.gamma(self.a)
        return Discrete(shares, 50).rvs(random_state)

    def logpmf(self, y):
        return stats.dirichlet_multinomial.logpmf(y, self.a, 50)


def log_density(distribution, y):
    return distribution.logpmf(y) if hasattr(distribution, "logpmf") else distribution.logpdf(y)


def with_ends(below, first, last):
    return np.pad(below, [(0, 0), (first is not None, last is not None)], constant_values=(first or 0, last or 0))


def gamma(mu, alpha):
    return stats.gamma(alpha, scale=mu / alpha)


def negative_binomial(mu, alpha):
    return stats.nbinom(alpha, alpha / (alpha + mu))


def lognormal(mu, sigma):
    return stats.lognorm(sigma, scale=np.exp(mu))


# From the main parameter, the trials, and the other parameters by name.
FAMILIES = {
    "gaussian": lambda mu, n, sigma: stats.norm(mu, sigma),
    "t": lambda mu, n, sigma, nu: stats.t(nu, mu, sigma),
    "laplace": lambda mu, n, b: stats.laplace(mu, b),
    "asymmetriclaplace": lambda mu, n, b, kappa: stats.laplace_asymmetric(kappa, mu, 1 / b),
    "exgaussian": lambda mu, n, sigma, nu: stats.exponnorm(nu / sigma, mu, sigma),
    "vonmises": lambda mu, n, kappa: stats.vonmises(kappa, mu),
    "lognormal": lambda mu, n, sigma: lognormal(mu, sigma),
    "exponential": lambda mu, n: stats.expon(scale=mu),
    "gamma": lambda mu, n, alpha: gamma(mu, alpha),
    "weibull": lambda mu, n, alpha: stats.weibull_min(alpha, scale=mu / special.gamma(1 + 1 / alpha)),
    "wald": lambda mu, n, lam: stats.invgauss(mu / lam, scale=lam),
    "beta": lambda mu, n, kappa: stats.beta(mu * kappa, (1 - mu) * kappa),
    "bernoulli": lambda p, n: Discrete(np.column_stack([1 - p, p])),
    "binomial": lambda p, n: stats.binom(n, p),
    "beta_binomial": lambda p, n, kappa: stats.betabinom(n, p * kappa, (1 - p) * kappa),
    "poisson": lambda mu, n: stats.poisson(mu),
    "negativebinomial": lambda mu, n, alpha: negative_binomial(mu, alpha),
    "hurdle_gamma": lambda mu, n, alpha, psi: WithZeros(gamma(mu, alpha), psi, True),
    "hurdle_lognormal": lambda mu, n, sigma, psi: WithZeros(lognormal(mu, sigma), psi, True),
    "hurdle_poisson": lambda mu, n, psi: WithZeros(stats.poisson(mu), psi, True),
    "hurdle_negativebinomial": lambda mu, n, alpha, psi: WithZeros(negative_binomial(mu, alpha), psi, True),
    "zero_inflated_poisson": lambda mu, n, psi: WithZeros(stats.poisson(mu), psi, False),
    "zero_inflated_binomial": lambda p, n, psi: WithZeros(stats.binom(n, p), psi, False),
    "zero_inflated_negativebinomial": lambda mu, n, alpha, psi: WithZeros(negative_binomial(mu, alpha), psi, False),
    "cumulative": lambda below, n: Discrete(np.diff(with_ends(below, 0, 1))),
    "sratio": lambda stop, n: Discrete(with_ends(stop, None, 1) * with_ends(np.cumprod(1 - stop, 1), 1, None)),
    "categorical": lambda odds, n: Discrete(special.softmax(with_ends(np.log(odds), 0, None), axis=1)),
    "multinomial": lambda odds, n: Discrete(special.softmax(with_ends(np.log(odds), 0, None), axis=1), 10**6),
    "dirichlet_multinomial": lambda a, n: DirichletCounts(a),
}


@dataclass
class Case:
    """The predictor is `centre` plus `spread` times a sum of standardised columns."""

    family: str
    link: str
    centre: Any
    spread: float
    others: dict = field(default_factory=dict)  # a pair is the centre and spread of a parameter with its own formula
    trials: int | None = None
    offset: tuple[float, float] | None = None  # its mean and sd
    terms: str = TERMS

    def __str__(self):
        extras = [f"{key}={value}" for key, value in vars(self).items() if key in ("trials", "offset") and value]
        extras += [f"{name}~" for name, value in self.others.items() if isinstance(value, tuple)]
        centre = f"{np.ravel(self.centre)[0]:g}"
        return " ".join([self.family, self.link, centre, *extras, self.terms.removesuffix(TERMS)]).strip()


SIGMA, THRESHOLDS = {"sigma": 3e3}, np.array([-9.0, -5, 0, 4, 8])
LOCATIONS = {
    "gaussian": SIGMA,
    "t": SIGMA | {"nu": 3},
    "laplace": {"b": 3e3},
    "asymmetriclaplace": {"b": 1e-2, "kappa": 4},
    "exgaussian": SIGMA | {"nu": 6e3},
}
POSITIVE = {"exponential": {}, "gamma": {"alpha": 40}, "weibull": {"alpha": 8}, "wald": {"lam": 3e7}}
POSITIVE |= {"hurdle_gamma": {"alpha": 40, "psi": 0.1}}
COUNTS = {"poisson": {}, "negativebinomial": {"alpha": 20}, "hurdle_poisson": {"psi": 0.05}}
COUNTS |= {"hurdle_negativebinomial": {"alpha": 20, "psi": 0.9}, "zero_inflated_poisson": {"psi": 0.1}}
COUNTS |= {"zero_inflated_negativebinomial": {"alpha": 20, "psi": 0.7}}
SHARES = {"binomial": {}, "beta_binomial": {"kappa": 1e6}, "zero_inflated_binomial": {"psi": 0.2}}
MILLION = {"identity": (1e6, 1e5), "log": (14, 0.3), "inverse": (1e-6, 1e-7)}
RARE = {"logit": (-11.5, 1), "probit": (-4.3, 0.2), "cloglog": (-11.5, 1)}
STEEP = {"logit": 1, "probit": 0.55, "cloglog": 0.5}
LOGNORMAL = {"lognormal": {"sigma": 5}, "hurdle_lognormal": {"sigma": 0.01, "psi": 0.5}}
CASES = [
    *(Case(f, link, *MILLION[link], others) for f, others in (LOCATIONS | POSITIVE).items() for link in MILLION),
    *(Case(f, link, *MILLION[link], others) for f, others in COUNTS.items() for link in ("identity", "log")),
    *(Case(f, "log", -12, 1, others, offset=(16, 1)) for f, others in (COUNTS | POSITIVE).items()),
    *(Case(f, link, *RARE[link], others, 10**7) for f, others in SHARES.items() for link in RARE),
    *(Case(f, "identity", 1e-5, 1e-6, SHARES[f], 10**7) for f in ("binomial", "zero_inflated_binomial")),
    *(Case("beta", link, *RARE[link], {"kappa": 1e7}) for link in RARE),
    *(Case("bernoulli", link, 0, 4 * k) for link, k in STEEP.items()),
    *(Case("bernoulli", link, -7 * k, 2.5 * k) for link, k in STEEP.items()),
    *(Case("bernoulli", link, -20, k, offset=(19, 1)) for link, k in STEEP.items()),
    *(Case(f, link, THRESHOLDS * k, 4 * k) for f in ("cumulative", "sratio") for link, k in STEEP.items()),
    *(Case(f, "identity", 30, 6, others) for f, others in LOGNORMAL.items()),
    *(Case(f, "log", 3, 0.2, others) for f, others in LOGNORMAL.items()),
    *(Case(f, "inverse", 0.05, 0.005, others) for f, others in LOGNORMAL.items()),
    Case("wald", "inverse_squared", 1e-12, 1e-13, POSITIVE["wald"]),
    Case("vonmises", "identity", 3, 0.1, {"kappa": 300}),
    Case("bernoulli", "identity", 0.5, 0.05),
    Case("poisson", "log", -6, 2.5),
    *(Case(f, "cloglog", 0, 1, others | {"alpha": 0.3}) for f, others in COUNTS.items() if "alpha" in others),
    Case("gaussian", "identity", -1e6, 1, {"sigma": 1}, offset=(1e6, 1e3)),
    Case("cumulative", "logit", THRESHOLDS + 50, 4, offset=(50, 1)),
    Case("cumulative", "logit", np.linspace(-12, 12, 20), 5),
    Case("categorical", "log", np.array([-3.0, 1]), 4),
    Case("multinomial", "log", np.array([-11.0, 3]), 1),
    Case("dirichlet_multinomial", "log", np.array([1.0, 3, 4]), 0.5),
    # Parameters with formulas
    Case("gaussian", "identity", 1e6, 1e5, {"sigma": (5, 1)}),
    Case("laplace", "identity", 1e6, 1e5, {"b": (9, 1)}),
    Case("beta", "logit", -3, 1, {"kappa": (7, 1)}),
    Case("negativebinomial", "log", 6, 1, {"alpha": (4, 1)}),
    Case("hurdle_poisson", "log", 3, 1, {"psi": (-4, 2)}),
    # Columns that are hard to scale by
    *(
        Case(family, link, centre, spread, others, terms=terms + TERMS)
        for family, link, centre, spread, others in [
            ("gaussian", "identity", 1e4, 1, {"sigma": 1}),
            ("bernoulli", "logit", -2, 2, {}),
            ("poisson", "log", 9, 0.5, {}),
        ]
        for terms in ("year + I(year**2) + ", "year + d:year + ", "0 + f + year + ")
    ),
    Case("bernoulli", "logit", 0, 1, terms="skewed + " + TERMS),
]


def predictors(rng, rows):
    group = np.arange(rows) % GROUPS
    data = pd.DataFrame({"g": group, "x": 100 + 10 * rng.normal(rng.normal(0, 0.5, GROUPS)[group])})
    return data.assign(
        d=rng.binomial(1, 0.3, rows), f=rng.choice(list("abc"), rows), year=rng.integers(2000, 2011, rows),
        skewed=rng.lognormal(0, 3, rows),
    )  # fmt: skip


class Problem:
    """A case's data, its likelihood, and the log density of the library's default priors.

    A point holds each predictor's coefficients on orthonormal columns, then the logs or logits of other parameters.
    """

    def __init__(self, case, rows=2_000, **options):
        self.case, rng = case, np.random.default_rng(0)
        data = predictors(rng, rows)
        self.offset = rng.normal(*case.offset, rows) if case.offset else np.zeros(rows)
        self.is_ordinal = case.family in ("cumulative", "sratio")
        columns = {"Intercept": np.ones(rows)} if "0 + " not in case.terms else {"f": pd.get_dummies(data.f)}
        named = {"between(x, gr=g)": data.groupby("g").x.transform("mean"), "I(year**2)": data.year**2}
        named |= {"d:year": data.d * data.year, **data[["x", "d", "year", "skewed"]]}
        columns |= {term: named[term] for term in case.terms.split(" + ") if term in named}
        self.columns = np.column_stack(list(columns.values())).astype(float)
        if "Intercept" in columns:
            self.columns[:, 1:] -= self.columns[:, 1:].mean(axis=0)  # where the intercept's prior applies
        basis, self.triangle = np.linalg.qr(self.columns)
        self.basis, self.triangle = basis * rows**0.5, self.triangle / rows**0.5
        self.owners = np.array(
            [name.replace("**", " ** ") for name, c in columns.items() for _ in range(np.size(c) // rows)]
        )
        signal = (data.x - 100) / 11 + 0.5 * data.d + 0.3 * (named["between(x, gr=g)"] - 100) / 5
        signal += ("year**2" in case.terms) * ((data.year - 2005) ** 2 - 10) / 10
        signal += ("d:year" in case.terms) * data.d * (data.year - 2005) / 3 + (
            "skewed" in case.terms
        ) * data.skewed / 2
        self.truth = self._true_parts(self.basis.T @ signal.to_numpy() / rows, self.basis.mean(axis=0))
        self.y = self.distribution(self.truth).rvs(random_state=rng)
        self.model = self._model(data.assign(o=self.offset), options)

    def _true_parts(self, signal, one):
        case = self.case
        if self.is_ordinal:
            return {"": case.spread * signal[1:], "threshold": case.centre}
        parts = {"": np.multiply.outer(one, case.centre) + np.multiply.outer(signal, case.spread + 0 * case.centre)}
        for name, value in case.others.items():
            is_formula = isinstance(value, tuple)
            line = special.logit if name == "psi" else np.log
            parts[name] = value[0] * one + value[1] * signal if is_formula else np.array(line(value))
        return parts

    def _model(self, data, options):
        case, left = self.case, "y | trials(n)" if self.case.trials else "y"
        if self.y.ndim == 2:
            counts = pd.DataFrame(self.y, columns=["y0", "y1", "y2"])
            data, left = data.join(counts), "counts(y0, y1, y2)"
        else:
            y = np.angle(np.exp(1j * self.y)) if case.family == "vonmises" else self.y
            data = data.assign(y=pd.Categorical(y, ordered=True) if self.is_ordinal else y, n=case.trials or 1)
        further = [f"{name} ~ {case.terms}" for name, value in case.others.items() if isinstance(value, tuple)]
        formula = lm.bf(f"{left} ~ {case.terms}" + " + offset(o)" * bool(case.offset), *further)
        link = None if case.family in SOFTMAX else case.link
        return lm.Model(formula, data, family=case.family, link=link, **options)

    def distribution(self, parts):
        eta = ((self.basis[:, self.is_ordinal :] @ parts[""]).T + self.offset).T
        main = INVERSE[self.case.link](parts["threshold"] - eta[:, None] if self.is_ordinal else eta)
        others = {name: natural(name, self.basis @ p if (p := parts[name]).ndim else p) for name in self.case.others}
        return FAMILIES[self.case.family](main, self.case.trials, **others)

    def true_point(self):
        return np.concatenate([np.ravel(part) for part in self.truth.values()])

    def parts(self, point):
        ends = np.cumsum([np.size(part) for part in self.truth.values()])[:-1]
        pieces = zip(self.truth.items(), np.split(point, ends), strict=True)
        return {name: piece.reshape(np.shape(part)) for (name, part), piece in pieces}

    def log_likelihoods(self, point):
        return log_density(self.distribution(self.parts(point)), self.y)

    def parameters(self, point):
        """By the library's names."""
        values, first = {}, int(self.is_ordinal)
        for name, part in self.parts(point).items():
            if name == "threshold" or not part.ndim:
                values[name] = part if name == "threshold" else natural(name, part)
                continue
            coefficients = np.linalg.solve(self.triangle[first:, first:], part)
            for term in dict.fromkeys(self.owners[first:]):
                values[f"{name}_{term}" if name else term] = coefficients[self.owners[first:] == term].squeeze()
        return values

    def log_prior(self, point):
        values, slots = self.parameters(point), self.model.table.slots
        assert values.keys() == slots.keys()
        return sum(PRIORS[slot.prior.name](values[name], **slot.prior.args).sum() for name, slot in slots.items())


def natural(name, line):
    return special.expit(line) if name == "psi" else np.exp(line)


class MaximumLikelihood:
    """Found by scoring from the truth."""

    def __init__(self, problem):
        self.problem, truth = problem, problem.true_point()
        steps = np.full(len(truth), 1e-7)
        steps[: np.size(problem.truth[""])] *= problem.case.spread
        scores = differences(problem.log_likelihoods, truth, np.diag(steps))
        self.axes = np.linalg.inv(np.linalg.cholesky(scores @ scores.T)) * steps  # each one standard error long
        self.point = self._mode(lambda point: problem.log_likelihoods(point).sum(), truth)

    def _mode(self, density, point):
        for _ in range(100):
            slope = 2 * differences(density, point, self.axes / 2)
            if np.abs(slope).max() < 0.01:
                return point
            point = point + 0.4 * np.clip(slope, -2, 2) @ self.axes
        raise AssertionError("no mode was found")

    def posterior_mode(self):
        problem = self.problem
        return self._mode(lambda point: problem.log_likelihoods(point).sum() + problem.log_prior(point), self.point)

    def distance(self, values):
        """The largest over the parameters, in standard errors."""
        names = list(self.problem.parameters(self.point))

        def flat(point):
            return np.concatenate([np.ravel(value) for value in self.problem.parameters(point).values()])

        errors = np.linalg.norm(differences(flat, self.point, self.axes), axis=0)
        found = np.concatenate([np.ravel(values[name]) for name in names])
        return np.abs((found - flat(self.point)) / errors).max()


def differences(function, point, directions):
    return np.array([(function(point + step) - function(point - step)) / 2 for step in directions])


def pull(problem):
    estimate = MaximumLikelihood(problem)
    return estimate.distance(problem.parameters(estimate.posterior_mode()))


def distance_of_fit(problem):
    model = problem.model
    with warnings.catch_warnings():
        warnings.simplefilter("error", lm.ConvergenceWarning)
        vector = model.read(model.fit(random_seed=1, progressbar=False)).vector
    means = {name: vector[parameter.positions].mean(axis=-1) for name, parameter in model.table.by_slot.items()}
    return MaximumLikelihood(problem).distance(means)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_default_posteriors_mode_is_the_maximum_likelihood_estimate(case):
    assert pull(Problem(case, 20_000 if case.family in COARSE else 2_000)) < 0.25


SAMPLED = ("gaussian", "gamma", "poisson", "binomial", "bernoulli", "categorical")


@pytest.mark.parametrize("case", [case for case in CASES if case.family in SAMPLED], ids=str)
def test_a_default_fit_of_2000_rows_is_within_half_a_standard_error(case):
    assert distance_of_fit(Problem(case)) < 0.5


def test_the_sweep_has_every_family_and_link():
    links = {name: family_of(name) for name in BUILTIN_FAMILIES}
    wanted = {(name, link) for name, f in links.items() for link in f.SUPPORTED_LINKS[f.likelihood.parent]}
    found = {(case.family, "softmax" if case.family in SOFTMAX else case.link) for case in CASES}
    assert wanted == found


@pytest.mark.parametrize("case", {case.family: case for case in CASES}.values(), ids=str)
def test_the_sweeps_parameters_are_the_librarys(case):
    problem = Problem(case)
    point, model = problem.true_point(), problem.model
    vector = np.empty((model.table.size, 1))
    for name, value in problem.parameters(point).items():
        vector[model.table.by_slot[name].positions, 0] = value
    (found,) = evaluate([model.plan(True).density.total()], vector)[0]
    expected = problem.log_likelihoods(point).sum()
    if case.family == "multinomial":
        expected = stats.multinomial.logpmf(problem.y, 10**6, problem.distribution(problem.truth).p).sum()
    assert found == pytest.approx(expected, abs=0.05)
