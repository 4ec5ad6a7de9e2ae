"""What a Python file imports, found by reading it."""

import ast

from tests.helpers import ROOT


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def file_of(module):
    """The repository's file for a module, or `None` if it has none."""
    path = ROOT.joinpath(*module.split("."))
    return next(
        filter(lambda file: file.is_file(), [path.with_suffix(".py"), path / "__init__.py"]), None
    )


def imported_modules(source):
    """The modules that code imports: at its top, inside a function, or through `Deferred`."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            modules |= {name if file_of(name) else node.module for name in inner}
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Deferred"):
            modules.add(ast.literal_eval(node.args[0]))
    return modules
