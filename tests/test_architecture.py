"""Imports run one way, and Bambi's private parts stay in one module."""

import ast
import graphlib
from pathlib import Path

import latentmundlak as lm

ROOT = Path(lm.__file__).parent
# Each may import only from those before it. Bambi's adapter stands apart from the rest of compat/.
STAGES = [
    *("errors", "support", "compat.adapter", "datasets", "spec", "expression", "formula", "design", "priors", "graph"),
    *("collapse", "sampling", "results", "storage", "compat", "calls", "model", "interpret", "studies", "simulate", ""),
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix("__init__").removesuffix("."): path
    for path in ROOT.rglob("*.py")
}


def imports():
    """Each module, with each dotted name that it imports, for type checking too."""
    for module, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, package + alias.name) for alias in node.names)


def own_imports():
    names = [(module, name.partition(".")[2]) for module, name in imports() if name.startswith("latentmundlak.")]
    return {(module, name if name in MODULES else name.rpartition(".")[0]) for module, name in names}


def stage(module):
    return STAGES.index(module if module in STAGES else module.partition(".")[0])


def test_imports_run_one_way():
    assert ("model", "design.assemble") in own_imports()
    assert [(module, other) for module, other in own_imports() if stage(other) > stage(module)] == []


def test_no_modules_import_each_other_in_a_circle():
    sorter = graphlib.TopologicalSorter()
    for module, other in own_imports():
        sorter.add(module, other)
    order = list(sorter.static_order())
    assert order.index("expression.nodes") < order.index("model")


def test_only_the_adapter_reaches_into_bambis_modules():
    inner = [(module, name) for module, name in imports() if name.startswith("bambi.") and name.count(".") > 1]
    assert {module for module, name in inner if name != "bambi.interpret.Result"} == {"compat.adapter"}
