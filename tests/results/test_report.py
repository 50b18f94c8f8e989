"""The paper's table and figure hold the fit's numbers, and their labels stay text."""

import io
import shutil
import subprocess
from xml.etree import ElementTree

import markdown
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.text import Text

import latentmundlak as lm
from latentmundlak.studies.performance import Study

COLUMNS = ["mean", "sd", "hdi95_lb", "hdi95_ub"]
AWKWARD = r"""<b>a</b> | *b* _c_ `d` [e](f) ![g](h) $x^2$ \input{i} 50% & ~j~ #1 "k" &amp;"""

pytestmark = pytest.mark.filterwarnings("ignore::latentmundlak.SpecificationWarning")


def fitted(formula, data, **options):
    model = lm.Model(formula, lm.load_data(data) if isinstance(data, str) else data, **options)
    return model, model.fit(random_seed=1, progressbar=False)


@pytest.fixture(autouse=True)
def closes_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def siblings():
    return fitted("Y ~ X + Z + latent(X, gr=id) + (1|id)", "siblings_gaussian")


@pytest.fixture(scope="module")
def wages():
    means = " + ".join(f"between({name}, gr=nr)" for name in ("exper", "married", "union"))
    return fitted(f"wage ~ exper + married + union + school + {means} + (1|nr)", "wage_panel")


def cells(html):
    root = ElementTree.fromstring(f"<all>{html}</all>".replace("&emsp;", ""))
    assert {element.tag for element in root.iter()} <= {
        "all",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "strong",
        "p",
        "em",
    }
    return [[" ".join("".join(cell.itertext()).split()) for cell in row] for row in root.iter("tr")]


def texts_outside(figure):
    figure.canvas.draw()
    ticks = {tick.label1 for axes in figure.axes for tick in axes.xaxis.get_major_ticks()}  # some lie past the limits
    boxes = {text: text.get_window_extent() for text in figure.findobj(Text) if text.get_visible() and text.get_text()}
    return [
        text
        for text, box in boxes.items()
        if text not in ticks and figure.bbox.padded(1).count_contains(box.corners()) < 4
    ]


@pytest.mark.parametrize("robust", [None, "id"])
def test_the_numbers_are_those_of_the_other_tables(siblings, robust):
    model, idata = siblings
    table = model.report(idata, robust=robust).table
    summary, variances = model.summary(idata, robust=robust), model.variances(idata, robust=robust)
    expected = pd.concat(
        [
            model.effects(idata, robust=robust),
            summary.loc[["Z", "Intercept", "1|id_sigma", "sigma"]],
            variances.loc[["icc", "r2_within", "r2_between"]],
        ]
    )
    assert list(table.index.unique("section")) == ["X", "Coefficients", "Variation"]
    np.testing.assert_allclose(table[COLUMNS], expected[COLUMNS], atol=2e-3)


def test_the_cells_show_those_numbers(wages):
    report = wages[0].report(wages[1])
    shown = [row for row in cells(report.to_html())[1:] if row[1]]
    assert len(shown) == len(report.table)
    for row, (mean, sd) in zip(shown, report.table[["mean", "sd"]].to_numpy(), strict=True):
        assert float(row[1].replace("\N{MINUS SIGN}", "-")) == pytest.approx(mean, abs=0.005)
        assert not row[2] or float(row[2]) == pytest.approx(sd, rel=0.5)
    assert "4,360 rows in 545 groups" in report.note and "on 3 df" in report.note


def test_the_exposures_lead(wages):
    model, idata = wages
    table = model.report(idata, exposures="union").table
    assert list(table.index.unique("section"))[:2] == ["union", "Covariates"]
    assert table.loc[("Covariates", "exper, within"), "mean"] == pytest.approx(float(idata.posterior["exper"].mean()))
    assert [axes.get_title("left") for axes in model.plot_effects(idata, exposures=["union", "exper"]).axes] == [
        "union",
        "exper",
    ]


def test_means_that_were_not_written_out_are_covariates():
    model, idata = fitted(
        "wage ~ exper + married + union + between(union, gr=nr) + between(gr=nr) + (1|nr)", "wage_panel"
    )
    assert list(model.report(idata).table.index.unique("section"))[:2] == ["union", "Covariates"]
    assert len(model.plot_effects(idata).axes) == 1


def test_ratios():
    model, idata = fitted("Y ~ X + Z + between(X, gr=id) + (1|id)", "siblings_bernoulli", family="bernoulli")
    table = model.report(idata, scale="ratio").table["mean"]
    assert table["X (odds ratio per unit)"].iloc[0] == pytest.approx(float(np.exp(idata.posterior["X"]).mean()))
    assert table["Exponentiated coefficients"].to_dict() == {
        "Z": pytest.approx(float(np.exp(idata.posterior["Z"]).mean()))
    }
    (axes,) = model.plot_effects(idata, scale="ratio").axes
    assert (
        axes.get_xscale() == "log" and axes.get_xlabel().startswith("Odds ratio") and axes.lines[0].get_xdata()[0] == 1
    )
    options = {"scale": "ratio", "robust": "id"}
    found = model.hypothesis(idata, "within > 1", **options)[["hdi95_lb", "hdi95_ub"]].iloc[0] + 1
    np.testing.assert_allclose(found, model.effects(idata, **options).loc["within", found.index].astype(float))


def test_a_model_without_effects_has_a_table_but_no_figure():
    model, idata = fitted("mathach ~ sex * ses", "hsb82")
    table = model.report(idata, labels={"sex": "Sex", "ses": "SES"}).table
    assert list(table.loc["Coefficients"].index) == [
        "Sex: Male",
        "SES",
        "Sex \N{MULTIPLICATION SIGN} SES: Male",
        "Intercept",
    ]
    with pytest.raises(lm.ModelError, match="no latent"):
        model.plot_effects(idata)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.just(AWKWARD) | st.text(AWKWARD + "\n\t-:", min_size=1, max_size=12).filter(str.split))
def test_labels_stay_text(siblings, label):
    report = siblings[0].report(siblings[1], labels={"X": label, "Z": label, "Y": label})
    rendered = markdown.markdown(report.to_markdown(), extensions=["extra", "pymdownx.tilde", "pymdownx.arithmatex"])
    assert cells(rendered) == cells(report.to_html())
    assert [row[0] for row in cells(rendered)].count(" ".join(label.split())) == 2


def test_latex_holds_no_command_of_a_label(siblings):
    latex = siblings[0].report(siblings[1], labels={"Z": r"[\input{a}] 5% & $b_c$ |"}).to_latex()
    assert r"{[}\textbackslash{}input\{a\}{]} 5\% \& \$b\_c\$ \textbar{}" in latex and latex.isascii()


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and Poppler")
def test_latex_compiles(siblings, tmp_path):
    latex = siblings[0].report(siblings[1], labels={"X": AWKWARD, "Y": AWKWARD}).to_latex()
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{latex}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, check=True, capture_output=True)
    text = subprocess.run(["pdftotext", "t.pdf", "-"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "input{i} 50% &" in text and "Contextual" in text


def test_the_figure_draws_the_intervals_and_keeps_its_labels_whole(wages):
    model, idata = wages
    long = "Covered by a collective bargaining agreement in the $main$ job held at the time of the interview"
    figure = model.plot_effects(idata, robust="nr", labels={"union": long, "wage": long})
    effects = model.effects(idata, robust="nr").drop(["reliability", "mundlak_test"])
    drawn = [line.get_xdata() for axes in figure.axes for line in axes.lines[1::2]]
    np.testing.assert_allclose(drawn, effects[["hdi95_lb", "hdi95_ub"]])
    assert not texts_outside(figure)
    figure.savefig(io.BytesIO())


def test_long_names_in_the_forest_plot_are_whole():
    name = "household_income_before_taxes_and_transfers_in_thousands_of_dollars"
    data = lm.load_data("siblings_gaussian").rename(columns={"Z": name})
    fit = fitted(f"Y ~ X * {name} + between(X, gr=id) + (1|id)", data)
    figure = lm.compare(
        {"the observed mean with a cross-level interaction and a random intercept": fit, "b": fit}
    ).plot(title=name * 3)
    assert not texts_outside(figure)
    titles = [axes._left_title.get_window_extent() for axes in figure.axes]
    assert all(title.count_overlaps(titles) == 1 for title in titles)
    assert name in [axes.get_title("left").replace("\n", "") for axes in figure.axes]


@pytest.mark.parametrize("call", ["report", "plot_effects"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": {"x": "a"}}, "Did you mean 'X'"),
        ({"labels": {"X": 1}}, "dict of texts"),
        ({"exposures": "Z"}, "exposures= names 'Z'"),
        ({"prob": 95}, "probability"),
        ({"sacle": "ratio"}, "Did you mean 'scale'"),
    ],
)
def test_refusals(siblings, call, options, message):
    with pytest.raises(lm.ModelError, match=message):
        getattr(siblings[0], call)(siblings[1], **options)


def test_variances_of_a_null_model_are_its_sds():
    model, idata = fitted("mathach ~ 1 + (1|school)", "hsb82")
    between, within = (idata.posterior[name].to_numpy() ** 2 for name in ("1|school_sigma", "sigma"))
    expected = {
        "icc": between / (between + within),
        "r2_within": 0,
        "r2_between": 0,
        "variance_within": within,
        "variance_between": between,
        "residual_within": within,
        "residual_between": between,
    }
    assert model.variances(idata)["mean"].to_dict() == pytest.approx(
        {name: np.mean(x) for name, x in expected.items()}, abs=1e-9
    )


def test_variances_of_three_levels():
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(6000), rng.integers(1, 6, 6000))
    data = pd.DataFrame({"g": g, "top": g // 3, "x": rng.normal(size=len(g)), "z": rng.normal(size=2000)[g // 3]})
    data["y"] = rng.normal(data["x"] + rng.normal(size=6000)[g] + data["z"] * 2 + rng.normal(size=2000)[g // 3])
    model, idata = fitted("y ~ x + z + (1|g) + (1|top)", data)
    expected = {
        "icc": 6 / 8,
        "icc[g]": 1 / 8,
        "icc[top]": 5 / 8,
        "r2_within": 0.5,
        "r2_between": 4 / 6,
        "r2[g]": 0,
        "r2[top]": 0.8,
    }
    assert model.variances(idata)["mean"][list(expected)].to_dict() == pytest.approx(expected, abs=0.04)


def test_power_is_the_share_of_intervals_that_exclude_zero():
    lower = np.array([0.1, -0.2, -3, 0.5])
    numbers = {
        "truth": 1.0,
        "mean": lower + 1,
        "hdi95_lb": lower,
        "hdi95_ub": lower + 2,
        "hdi99_lb": lower - 0.3,
        "hdi99_ub": lower + 2.3,
    }
    study = Study(
        pd.DataFrame({"estimator": "a", "quantity": "within", "scale": "per unit", "status": "ok", **numbers}), []
    )
    assert list(study.table().loc[0, ["power", "power_mcse"]]) == [0.75, pytest.approx(np.sqrt(0.75 * 0.25 / 4))]
    assert study.table(0.99).loc[0, "power"] == 0.5
    assert study.plot("within", measures=["power"]).axes[0].get_title("left") == "Power"
