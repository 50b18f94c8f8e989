"""The Python blocks of the README and the manual run, top to bottom per page, and their fits converge."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TEXTS = {page: page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


@pytest.mark.examples
@pytest.mark.filterwarnings("error::latentmundlak.ConvergenceWarning")
@pytest.mark.parametrize("page", [page for page in TEXTS if "```python" in TEXTS[page]], ids=lambda page: page.stem)
def test_page_runs(page, tmp_path, monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    text, namespace = TEXTS[page], {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or unclosed, so it would not be run"
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))  # tracebacks then give the page's line numbers
        exec(compile(padding + block[1], str(page), "exec"), namespace)
    plt.close("all")
