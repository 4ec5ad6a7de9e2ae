"""Holds BUILD's targets to the files and to their imports. Its Starlark is also Python."""

import importlib.metadata
import re
import sys

import pytest

from bcn_keras.cli.reference import COMMANDS
from tests.helpers import ROOT
from tests.imports import file_of, imported_modules, module_name

DISTRIBUTIONS = importlib.metadata.packages_distributions()
# Scripts that run in environments of their own, which Bazel does not make.
OTHER_ENVIRONMENTS = {
    "experiments/benchmarks/peers.py",
    "experiments/timm_parity.py",
    "experiments/processor_parity.py",
    "tests/installed.py",
}
OPTIONAL = "jax"  # It is imported only where it is the back end of Keras.


def glob(include, exclude=()):
    def matches(patterns):
        patterns = (re.sub(r"\*\*$", "**/*", pattern) for pattern in patterns)
        files = (file for pattern in patterns for file in ROOT.glob(pattern) if file.is_file())
        return {file.relative_to(ROOT).as_posix() for file in files}

    return sorted(matches(include) - matches(exclude))


@pytest.fixture(scope="module")
def targets():
    found = {}

    def rule(name, **attributes):
        found[name] = attributes

    rules = dict.fromkeys(("py_library", "py_binary", "py_test"), rule)
    exec((ROOT / "BUILD").read_text(), {"load": lambda *_: None, "glob": glob, **rules})
    return found


def closure(targets, name, attribute):
    """An attribute's values in a target and in all those that it depends on."""
    values = set(targets[name].get(attribute, ()))
    for dependency in targets[name].get("deps", ()):
        if dependency.startswith(":"):
            values |= closure(targets, dependency[1:], attribute)
    return values


def test_every_listed_file_exists_and_every_file_of_the_package_is_listed(targets):
    listed = {
        file
        for name in targets
        for part in ("srcs", "data")
        for file in targets[name].get(part, ())
    }
    assert [file for file in listed if not (ROOT / file).is_file()] == []
    packaged = {file for file in glob(["bcn_keras/**"]) if not file.endswith((".pyc", "py.typed"))}
    assert packaged <= {*targets["library"]["srcs"], *targets["library"]["data"]}


def test_each_command_and_each_test_file_has_its_target(targets):
    for command in COMMANDS:
        module = module_name(ROOT / targets[command]["main"])
        assert module.removesuffix(".__main__") == f"bcn_keras.{command}"
    tests = {name: target["args"][0] for name, target in targets.items() if "args" in target}
    assert sorted(tests.values()) == glob(["tests/**/test_*.py"])
    for name, file in tests.items():
        conftests = {
            str(folder / "conftest.py") for folder in (ROOT / file).relative_to(ROOT).parents
        }
        assert conftests & {*glob(["tests/**/conftest.py"])} <= closure(targets, name, "srcs"), name


def test_each_target_has_all_that_its_sources_import(targets):
    missing = set()
    for name, target in targets.items():
        sources, dependencies = closure(targets, name, "srcs"), closure(targets, name, "deps")
        for source in {*target["srcs"]} - OTHER_ENVIRONMENTS:
            for module in imported_modules((ROOT / source).read_text()):
                package = module.split(".")[0]
                if file_of(module):
                    is_there = file_of(module).relative_to(ROOT).as_posix() in sources
                elif (
                    package in sys.stdlib_module_names
                    or package == OPTIONAL
                    or (ROOT / package).is_dir()
                ):
                    is_there = True
                else:
                    names = (
                        re.sub(r"[-.]", "_", x).lower() for x in DISTRIBUTIONS.get(package, ())
                    )
                    is_there = any(f"@pypi//{name}" in dependencies for name in names)
                if not is_there:
                    missing.add((source, module))
    assert not missing, sorted(missing)
