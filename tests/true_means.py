"""Simulations in which the contextual effect is 1.5, beside the terms that could change what a latent mean is."""

import numpy as np
import pandas as pd

import latentmundlak as lm

MEAN = "latent(x, gr=g) + (1|g)"
CASES = {}


def case(simulate):
    """`simulate(rng, groups)` gives the formula, the data and the true values of some further coefficients."""
    CASES[simulate.__name__] = simulate
    return simulate


def pupils(rng, groups, size, within=0.0, between=0.0, group_sd=0.6):
    """`u` is the true mean of `x`. The covariate `w` moves `x` by other slopes within and between groups."""
    g = np.repeat(np.arange(groups), size)
    level, own = rng.normal(0, group_sd, groups)[g], rng.normal(0, 0.8, len(g))
    u, a = between * level + rng.normal(0, 0.6, groups)[g], rng.normal(0, 0.5, groups)[g]
    x, w = rng.normal(u + within * own, 0.9), level + own
    y = rng.normal(x + 1.5 * u + a + 0.3 * w * bool(within or between))
    return pd.DataFrame({"g": g, "t": np.tile(np.arange(size), groups), "u": u, "a": a, "w": w, "x": x, "y": y})


def uneven(rng, data):
    return data[data.t < rng.choice([1, 2, 2, 3, 8], data.g.max() + 1)[data.g]]


def with_gaps(rng, data):
    return data.assign(x=data.x.mask(rng.random(len(data)) < np.where(data.w > 0, 0.4, 0.1)))


@case
def covariate(rng, groups):
    return f"y ~ x + w + {MEAN}", pupils(rng, groups, 2, 0.6, 0.7).round(2), {"w": 0.3}


@case
def opposite_slopes_in_uneven_groups(rng, groups):
    return f"y ~ x + w + {MEAN}", uneven(rng, pupils(rng, groups, 8, 0.7, -0.7)), {"w": 0.3}


@case
def gaps(rng, groups):
    return f"y ~ mi(x) + w + {MEAN}", with_gaps(rng, pupils(rng, groups, 3, 0.7, -0.7)), {"w": 0.3}


@case
def gaps_in_uneven_groups(rng, groups):
    return f"y ~ mi(x) + w + {MEAN}", with_gaps(rng, uneven(rng, pupils(rng, groups, 8, 0.7, 1.4))), {"w": 0.3}


@case
def written(rng, groups):
    formula = lm.bf(f"y ~ x + w + {MEAN}") + lm.bf("x ~ w + (1|g)")
    return formula, pupils(rng, groups, 2, 0.7, 0.7), {"w": 0.3}


@case
def written_with_a_mean(rng, groups):
    formula = lm.bf(f"y ~ x + w + {MEAN}") + lm.bf("x ~ w + between(w, gr=g) + (1|g)")
    return formula, pupils(rng, groups, 2, 0.7, -0.7), {"w": 0.3}


@case
def written_without_a_mean(rng, groups):
    formula = lm.bf(f"y ~ x + w + {MEAN}") + lm.bf("x ~ w + (1|g)")
    return formula, pupils(rng, groups, 2, 0.7, -0.7), {"w": 0.3}


def _schools(rng, groups):
    data = pupils(rng, groups, 3, 0.7, -0.7).assign(school=lambda d: d.g // 5)
    w, v = (rng.normal(0, 0.5, data.school.max() + 1)[data.school] for _ in range(2))
    v = v + 0.8 * w
    return data.assign(w=data.w + w, x=data.x + v, y=data.y + 0.3 * w + 2.5 * v - v)


@case
def nested(rng, groups):
    formula = f"y ~ x + w + latent(x, gr=school) + (1|school) + {MEAN}"
    return formula, _schools(rng, groups), {"w": 0.3, "latent(x, gr=school)": -1}


@case
def nested_gaps(rng, groups):
    formula = f"y ~ mi(x) + w + latent(x, gr=school) + (1|school) + {MEAN}"
    return formula, with_gaps(rng, _schools(rng, groups)), {"w": 0.3, "latent(x, gr=school)": -1}


@case
def trend_in_one_arm(rng, groups):
    data = pupils(rng, groups, 3).assign(arm=lambda d: d.g % 2)
    data = data.assign(trend=data.arm * data.t, x=data.x + 0.8 * data.arm * data.t)
    return f"y ~ x + arm * t + {MEAN}", data.assign(y=data.y + 0.8 * data.trend + 1.5 * 0.8 * data.arm), {"arm": 0}


def _made_from_x(name, size, make):
    def simulate(rng, groups):
        data = pupils(rng, groups, size)
        return f"y ~ x + z + {MEAN}", data.assign(z=make(data.x, data.groupby("g").x)).dropna().round(2), {"z": 0}

    CASES[name] = simulate


_made_from_x("logarithm", 3, lambda x, by: np.log(x + 7))
_made_from_x("row_before", 3, lambda x, by: by.shift())
_made_from_x("row_after", 5, lambda x, by: by.shift(-1))
_made_from_x("change", 4, lambda x, by: by.diff())
_made_from_x("running_total", 3, lambda x, by: by.cumsum())
_made_from_x("high_before", 4, lambda x, by: (by.shift() > 0).where(by.shift().notna()).astype(float))
_made_from_x("rank", 3, lambda x, by: by.rank())
_made_from_x("first", 3, lambda x, by: by.transform("first"))
_made_from_x("largest", 3, lambda x, by: by.transform("max"))
_made_from_x("any_high", 3, lambda x, by: 1 * (by.transform("max") > 1))
_made_from_x("first_high", 3, lambda x, by: 1 * (by.transform("first") > 0))
_made_from_x("high_mean", 3, lambda x, by: 1 * (by.transform("mean") > 0))


@case
def lag_term(rng, groups):
    return f"y ~ x + lag(x, gr=g, time=t) + {MEAN}", pupils(rng, groups, 3), {"lag(x, gr=g, time=t)": 0}


@case
def row_before_in_uneven_groups(rng, groups):
    data = uneven(rng, pupils(rng, groups, 8))
    return f"y ~ x + z + {MEAN}", data.assign(z=data.groupby("g").x.shift()).dropna(), {"z": 0}


@case
def row_before_beside_all_means(rng, groups):
    data = pupils(rng, groups, 4, 0.6, 0.7).assign(z=lambda d: d.groupby("g").x.shift())
    return f"y ~ x + z + w + between(gr=g) + {MEAN}", data.dropna(), {"z": 0, "between(w, gr=g)": 0}


@case
def many_unrelated_controls(rng, groups):
    data = pupils(rng, groups, 3).assign(f=rng.integers(40, size=3 * groups))
    controls = pd.DataFrame(rng.normal(rng.normal(0, 0.7, (groups, 6))[data.g])).add_prefix("w")
    return f"y ~ x + C(f) + {' + '.join(controls)} + {MEAN}", data.join(controls), {"w0": 0}


@case
def trend(rng, groups):
    data = pupils(rng, groups, 4, 0.6, 0.7)
    return f"y ~ x + w + C(t) + {MEAN}", data.assign(x=data.x + 0.7 * data.t, y=data.y + data.t), {"w": 0.3}


def _ageing(rng, groups):
    data, start = pupils(rng, groups, 4, 0.6, 0.7), rng.uniform(20, 24, groups)
    age, mean = start[data.g] + data.t, start[data.g] + 1.5
    return data.assign(age=age.round(1), x=data.x + 0.5 * age, y=data.y + 0.7 * age + 0.75 * mean)


@case
def age_in_a_panel(rng, groups):
    return f"y ~ x + w + age + {MEAN}", _ageing(rng, groups), {"age": 0.2}


@case
def age_in_a_written_submodel(rng, groups):
    formula = lm.bf(f"y ~ x + w + age + {MEAN}") + lm.bf("x ~ w + age + (1|g)")
    return formula, _ageing(rng, groups), {"age": 0.2}


@case
def two_exposures(rng, groups):
    data = pupils(rng, groups, 3, 0.6, 0.7).assign(z=lambda d: np.tanh(d.w).round(2))
    return f"y ~ x + w + z + latent(w, gr=g) + {MEAN}", data, {"latent(w, gr=g)": 0, "z": 0}


@case
def crossed(rng, groups):
    data = pupils(rng, groups // 10, 10, 0.6, 0.7).assign(rater=lambda d: rng.integers(30, size=len(d)))
    shift = rng.normal(0, 0.7, 30)[data.rater]
    return (
        f"y ~ x + w + latent(x, gr=rater) + (1|rater) + {MEAN}",
        data.assign(x=data.x + shift, y=data.y + shift),
        {"w": 0.3},
    )


@case
def close_correlate_of_the_mean(rng, groups):
    data = pupils(rng, groups, 4).assign(z=lambda d: rng.normal(d.u[::4], 0.4)[d.g])
    return f"y ~ x + z + {MEAN}", data.assign(y=data.y + data.z), {"z": 1}
