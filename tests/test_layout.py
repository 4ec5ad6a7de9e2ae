"""The package's layers, and the rules of its style that a machine can check."""

import ast
import collections
import graphlib

import pytest

from tests.helpers import ROOT
from tests.imports import imported_modules, module_name

SOURCES = {module_name(path): path.read_text() for path in ROOT.glob("bcn_keras/**/*.py")}
MATHS = ("layers", "losses", "ops")
# Each layer may import only those after it. The commands stand above them all.
LAYERS = [
    *("cli", "api", "jobs", "training", "training.probe", "training.tuning", "training.fitted"),
    *(
        "training.input",
        "training.recipe",
        "checks",
        "season",
        "reports",
        "export",
        "server",
        "runs",
        "inference",
    ),
    *("features", "models", "readers", "dataset", "images", *MATHS, "common"),
]
KERAS_OVERRIDES = {"build", "call", "get_config", "compute_output_shape", "compute_output_spec"}


def layer_of(module):
    """The innermost layer that holds a module, or `None` for a command or another package."""
    holders = [layer for layer in LAYERS if f"{module}.".startswith(f"bcn_keras.{layer}.")]
    return None if module.endswith("__main__") else max(holders, key=len, default=None)


def test_every_module_is_in_a_layer_or_is_a_command():
    commands = {module for module, source in SOURCES.items() if '== "__main__"' in source}
    assert {module for module in SOURCES if not layer_of(module)} - commands == {"bcn_keras"}


def test_deferred_and_inner_imports_are_seen():
    source = """
api = Deferred("bcn_keras.api")
def job():
    from bcn_keras.jobs import train
    from bcn_keras.common.console import log
"""
    expected = {"bcn_keras.api", "bcn_keras.jobs.train", "bcn_keras.common.console"}
    assert imported_modules(source) == expected


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    modules = [module for module in SOURCES if layer_of(module) == layer]
    assert modules
    above = LAYERS[: LAYERS.index(layer)]
    for module in modules:
        imported = imported_modules(SOURCES[module])
        assert not {name for name in imported if layer_of(name) in above}, module
        if layer in MATHS:
            assert not {name for name in imported if name.startswith("tensorflow")}, module


def test_no_modules_import_each_other_by_any_way():
    graph = {module: imported_modules(source) for module, source in SOURCES.items()}
    del graph["bcn_keras"]  # It imports the API only when that is first used.
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_every_module_class_and_public_function_has_a_docstring():
    def undocumented(node, name):
        if not ast.get_docstring(node):
            yield name
        for child in [] if isinstance(node, ast.FunctionDef) else node.body:
            is_public = isinstance(child, ast.FunctionDef) and not child.name.startswith("_")
            if isinstance(child, ast.ClassDef) or (is_public and child.name not in KERAS_OVERRIDES):
                yield from undocumented(child, f"{name}.{child.name}")

    found = [
        name
        for module, source in SOURCES.items()
        for name in undocumented(ast.parse(source), module)
    ]
    assert not found, found


def test_no_two_classes_share_a_name():
    names = collections.Counter(
        node.name.lstrip("_")
        for source in SOURCES.values()
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
