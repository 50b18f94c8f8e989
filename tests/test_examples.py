"""Each example runs at a small size and leaves its results."""

import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
RESULTS = {
    "demo": {"demo_hsb82.csv", "demo_siblings_gaussian.csv"},
    "siblings": {"siblings_gaussian.png", "siblings_bernoulli.png", "siblings_binary_exposure.png"},
    "confounded_groups": {"confounded_groups.png"},
    "high_school_and_beyond": {"high_school_and_beyond.png"},
    "wage_panel": {"wage_panel.png"},
    "reedfrogs": {"reedfrogs.png"},
}


@pytest.mark.examples
@pytest.mark.filterwarnings("ignore::latentmundlak.ConvergenceWarning")
@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"options"}))
def test_example_runs(name, tmp_path, monkeypatch, capsys):
    plt.switch_backend("agg")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--quick", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    plt.close("all")
    assert {path.name for path in tmp_path.iterdir()} == RESULTS[name]
    assert "failed" not in capsys.readouterr().out
