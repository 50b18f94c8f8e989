"""Imports run one way between the stages, and Bambi's private parts stay in one module."""

import ast
from pathlib import Path

import latentmundlak as lm

ROOT = Path(lm.__file__).parent
# Each may import only from those before it.
STAGES = [
    *(
        "errors",
        "arguments",
        "memory",
        "adapter",
        "datasets",
        "spec",
        "formula",
        "design",
        "priors",
        "graph",
        "sampling",
    ),
    *("results", "recipe", "storage", "aliases", "backend", "deprecated", "fitting", "predicting", "prior_draws"),
    *("provenance", "updating", "checking", "model", "interpret", "studies", "simulate", "__init__"),
]


def imports():
    """The stage of each file, with each dotted name that it imports."""
    for path in ROOT.rglob("*.py"):
        stage = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((stage, (package + alias.name).split(".")) for alias in node.names)


def test_imports_run_one_way():
    own = {(stage, name[1]) for stage, name in imports() if name[0] == "latentmundlak"}
    assert ("model", "design") in own
    assert [(stage, other) for stage, other in own if STAGES.index(other) > STAGES.index(stage)] == []


def test_only_the_adapter_reaches_into_bambis_modules():
    inner = [(stage, name) for stage, name in imports() if name[0] == "bambi" and len(name) > 2]
    assert {stage for stage, name in inner if name != ["bambi", "interpret", "Result"]} == {"adapter"}
