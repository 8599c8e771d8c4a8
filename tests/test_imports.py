"""Imports run one way. Those inside functions count too."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(("flashgpt", *path.relative_to(base).with_suffix("").parts)).removesuffix(".__init__"): path
    for folder, base in (("flashgpt", ROOT / "flashgpt"), ("model", ROOT), ("kernels", ROOT))
    for path in (ROOT / folder).rglob("*.py")
}
# From the top down. A module is in the layer with the longest name that its own starts with.
LAYERS = ["flashgpt", "flashgpt.model", "flashgpt.kernels.adapters", "flashgpt.kernels"]
ONLY_AT_THE_TOP = {"hydra", "omegaconf", "wandb", "transformers", "tokenizers"}


def imports_of(module):
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


def depth_of(module):
    return LAYERS.index(max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len))


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_knows_nothing_of_those_above_it(layer):
    modules = [module for module in SOURCES if LAYERS[depth_of(module)] == layer]
    assert modules
    for module in modules:
        for imported in imports_of(module):
            package = imported.partition(".")[0]
            allowed = (
                depth_of(imported) >= depth_of(module) if package == "flashgpt" else package not in ONLY_AT_THE_TOP
            )
            assert allowed, f"{module} imports {imported}"


def test_no_modules_import_each_other():
    graph = {module: SOURCES.keys() & imports_of(module) for module in SOURCES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCES)  # raises, naming any cycle
