"""Two backbones as one: all the features of the first, and the token of the second."""

import keras

SECOND, SECOND_TOKEN = "second", "second_token"


def join(first: keras.Model, second: keras.Model) -> keras.Model:
    inner = keras.Model(second.input, second.output, name=SECOND)
    token = keras.layers.Identity(name=SECOND_TOKEN)(inner(first.input)["token"])
    return keras.Model(first.input, first.output | {SECOND_TOKEN: token}, name="backbone")


def members(backbone: keras.Model) -> list[tuple[keras.Model, dict[str, str]]]:
    """Each backbone on its own, and its own name for each feature that it gives to the whole."""
    names = {name: name for name in backbone.output if name != SECOND_TOKEN}
    if SECOND_TOKEN not in backbone.output:
        return [(backbone, names)]
    first = keras.Model(backbone.input, {name: backbone.output[name] for name in names})
    return [(first, names), (backbone.get_layer(SECOND), {SECOND_TOKEN: "token"})]
