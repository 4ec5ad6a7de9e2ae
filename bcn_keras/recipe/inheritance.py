"""What `--init_from` takes over from the old run, whatever the recipe."""

import dataclasses
from typing import Any

from bcn_keras.backbones.spec import TRANSFORMER, BackboneSpec
from bcn_keras.backbones.weights import Weights
from bcn_keras.errors import UserError
from bcn_keras.models.settings import ModelSettings
from bcn_keras.runs.run import Run

FIXED = ("backbone", "mirror", "image_size")  # They are part of the old backbone's graph.


def with_inherited_flags(given: dict[str, Any], origin: Run) -> dict[str, Any]:
    """The old run's model flags, wherever the user set no other."""
    if given.get("weights"):
        raise UserError("--init_from and --weights both name the starting weights. Give one.")
    old = origin.record.flags
    for name in FIXED:
        if given.get(name, old[name]) != old[name]:
            raise UserError(f"--init_from needs the old run's --{name}={old[name]}. Leave it out.")
    names = [field.name for field in dataclasses.fields(ModelSettings)]
    inherited = {*names, "image_size", "crop_fraction", "framing"} - {"weights"}
    return {name: value for name, value in old.items() if name in inherited} | given


def stored_spec(origin: Run) -> BackboneSpec:
    """From the stored graph, since the checkpoint that it began as may be gone."""
    backbone = origin.model.get_layer("backbone")
    traits = TRANSFORMER if "token" in backbone.output else {}
    spec = BackboneSpec(
        Weights(str(origin.folder)), {}, lambda *_: backbone.get_layer("trunk"), **traits
    )
    return dataclasses.replace(spec, outputs=(*backbone.output,))
