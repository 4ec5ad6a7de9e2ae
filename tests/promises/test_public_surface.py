"""Programs written against a release keep working, so the public surface may only grow.

`surface.txt` is today's, and each `format_N/surface.txt` that of a release.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import tensorflow as tf

import bcn_keras
from bcn_keras import layers, losses
from bcn_keras.cli.reference import COMMANDS
from bcn_keras.inference.decision import Prediction


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    return f"{name}({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})"


def python_surface():
    for module in (bcn_keras, layers, losses):
        for name in module.__all__:
            if (public := getattr(module, name)) not in (bcn_keras.UserError, bcn_keras.Run):
                yield signature(f"{module.__name__}.{name}", public)
            if hasattr(public, "adapt"):
                yield signature(f"{module.__name__}.{name}.adapt", public.adapt)
    for name, method in vars(bcn_keras.Run).items():
        if name[0] != "_":
            yield signature(f"bcn_keras.Run.{name}", method)
    attributes = {field.name for field in dataclasses.fields(Prediction)} | set(vars(Prediction))
    yield from (f"Prediction.{name}" for name in sorted(attributes) if name[0] != "_")


def flag_surface():
    for command, settings in COMMANDS.items():
        for name, flag in sorted(settings.flags().items()):
            kind = "|".join(flag.choices) or flag.kind.__name__
            yield f"{command} --{name}: {kind} = {flag.default!r}"


def serving_surface(version):
    for name, function in sorted(tf.saved_model.load(version).signatures.items()):
        ends = {"in": function.structured_input_signature[1], "out": function.structured_outputs}
        for end, tensors in ends.items():
            for key, spec in sorted(tensors.items()):
                yield f"{name} {end} {key}: {spec.dtype.name} {spec.shape.as_list()}"


def test_the_surface_is_the_pinned_one(finished_run, tmp_path):
    version = bcn_keras.open_run(finished_run).export(tmp_path, top_k=2)
    surface = [*python_surface(), *flag_surface(), *serving_surface(version)]
    (tmp_path / "surface.txt").write_text("\n".join(surface) + "\n")
    pinned = Path(__file__).with_name("surface.txt").read_text().splitlines()
    assert surface == pinned, f"Today's surface is in {tmp_path}."


def covers(new, old):
    """An argument with a default may end a signature, and a value may join a flag's list."""
    if " --" in old:
        (flag, kinds, default), now = (re.split(": | = ", line) for line in (old, new + ":  = "))
        return [flag, default] == now[:3:2] and {*kinds.split("|")} <= {*now[1].split("|")}
    # A comma before the first argument too, so that all of them match alike.
    new, old = (line.replace("(", "(, ", 1).replace("(, )", "()") for line in (new, old))
    start, end = re.fullmatch(r"(.*?)(, \*\*\w+\)|\)|)", old).groups()
    return re.fullmatch(re.escape(start) + r"(, \w+=[^,]+)*" + re.escape(end), new)


@pytest.mark.parametrize("release", ["format_1", "format_2", "format_3", "format_4"])
def test_all_of_the_released_surface_is_kept(release):
    today, released = (
        (Path(__file__).parent / name).read_text().splitlines()
        for name in ("surface.txt", f"{release}/surface.txt")
    )
    assert [old for old in released if not any(covers(new, old) for new in today)] == []
    assert covers("f(a=1, **kwargs)", "f(**kwargs)")
    assert not covers("f(a, **kwargs)", "f(**kwargs)")
    assert not covers("f(a, b)", "f(a)")
    assert not covers("train --x: a = 'a'", "train --x: a|b = 'a'")
