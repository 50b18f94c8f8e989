"""`describe` against pandas and known truth, and `update` against building the model anew."""

import pickle

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from tests.helpers import grouped_data

DATA = grouped_data()


def test_counts_and_levels():
    data = DATA.assign(top=DATA["school"] * 0.5, yes=np.where(DATA["d"], "yes", "no"))
    table = lm.Model("y ~ mi(x_gaps) + z + top + yes + f + (1|g) + (1|school)", data).describe()
    assert table["level"].to_dict() == {
        "y": "rows",
        "x_gaps": "rows",
        "z": "g",
        "top": "school",
        "yes": "rows",
        "f": "rows",
    }
    for name, row in table.iterrows():
        by_group = data.groupby("g")[name]
        expected = [
            data[name].count(),
            data[name].isna().sum(),
            (by_group.count() > 0).sum(),
            (by_group.count() == 1).sum(),
            (by_group.nunique() > 1).sum(),
        ]
        assert list(row[["rows", "gaps", "groups", "singletons", "varying_groups"]]) == expected
    assert list(table.loc["yes", ["share_of", "mean"]]) == ["yes", pytest.approx(data["d"].mean())]
    assert list(table.loc["z", ["within_sd", "between_sd", "icc"]]) == [
        0,
        pytest.approx(data.groupby("g")["z"].first().std()),
        1,
    ]
    assert table.loc["f", "categories"] == 3


def test_sds_are_those_of_the_true_levels_in_uneven_groups():
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(20_000), rng.choice([1, 1, 2, 3, 9], 20_000))
    data = pd.DataFrame({"g": g, "x": 1e6 + rng.normal(rng.normal(0, 0.5, 20_000)[g], 2), "y": rng.normal(size=len(g))})
    row = lm.Model("y ~ x + between(x, gr=g)", data.sample(frac=1, random_state=0)).describe().loc["x"]
    np.testing.assert_allclose(row[["within_sd", "between_sd"]].astype(float), [2, 0.5], atol=0.04)
    assert row["icc"] == pytest.approx(0.25 / 4.25, abs=0.01)


def test_another_grouping_and_none():
    model = lm.Model("y ~ x_gaps + z", DATA, dropna=True)
    assert list(model.describe().columns) == ["level", "rows", "gaps", "mean", "sd"]
    assert list(model.describe().loc["x_gaps", ["rows", "gaps"]]) == [len(DATA) - 3, 3]
    assert model.describe(by="g").loc["z", "level"] == "g"
    with pytest.raises(lm.ModelError, match="by='G' is not a column"):
        model.describe(by="G")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (". ~ . + w", "y ~ x + z + (1|g) + w"),
        ("~ . - z", "y ~ x + (1|g)"),
        ("v ~ .", "v ~ x + z + (1|g)"),
        ("~ I(.5 * w) + np.abs(v) + .", "y ~ I(.5 * w) + np.abs(v) + x + z + (1|g)"),
        ("y ~ latent(x, gr=g)", "y ~ latent(x, gr=g)"),
    ],
)
def test_dots_stand_for_the_old_sides(change, expected):
    model = lm.Model("y ~ x + z + (1|g)", DATA)
    new, direct = model.update(change), lm.Model(expected, DATA)
    assert {name: str(slot.prior) for name, slot in new.table.slots.items()} == {
        name: str(slot.prior) for name, slot in direct.table.slots.items()
    }
    assert model.formula.main == "y ~ x + z + (1|g)"


def test_the_rest_is_kept_and_defaults_are_learnt_anew():
    def build(data):
        shift = 3
        assert shift
        model = lm.Model(
            lm.bf("y ~ I(x - shift) + t + w", "sigma ~ z"), data, "t", {"w": "normal(0, 7)"}, categorical="t"
        )
        model.set_priors({"sigma_z": "normal(0, 0.3)"})
        model.set_alias({"mu": {"w": "weight"}})
        return model

    other = grouped_data(seed=1).assign(y=lambda d: 100 * d["y"])
    shift = 50  # the caller's present value must not replace the one that the model was made with
    for model in (build(DATA), pickle.loads(pickle.dumps(build(DATA)))):
        new = model.update(data=other)
        assert str(new) == str(build(other)) != str(model)
        assert new.recipe.namespace["shift"] != shift
    assert "sigma_z" in model.update("y ~ w").table.slots


@pytest.mark.parametrize(
    "priors",
    [
        {"x": "normal(0, 7)", "z": "normal(0, 2)"},
        [lm.set_prior("normal(0, 7)", coef="x"), lm.set_prior("normal(0, 2)", coef="z")],
    ],
)
def test_a_dropped_terms_prior_goes_with_it(priors):
    with pytest.warns(UserWarning, match="no place for the priors of .*z"):
        new = lm.Model("y ~ x + z", DATA, priors=priors).update(". ~ . - z")
    assert new.table.slots["x"].prior.args["sigma"] == 7


def test_a_link_goes_with_its_family():
    model = lm.Model("b ~ x", DATA, family="bernoulli", link="probit")
    assert model.update("d ~ w").family.link["p"].name == "probit"
    assert model.update("k ~ w", family="poisson").family.link["mu"].name == "log"
    assert lm.Model(lm.bf("b ~ x", family="bernoulli"), DATA).update(family="gaussian").family.name == "gaussian"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"famly": "t"}, "Did you mean 'family'"),
        ({"dropna": "no"}, "True or False"),
        ({"formula": 3}, "formula"),
        ({"formula": ". ~ . + nothing"}, "nothing"),
    ],
)
def test_update_refusals(changes, message):
    with pytest.raises(lm.ModelError, match=message):
        lm.Model("y ~ x", DATA).update(**changes)
