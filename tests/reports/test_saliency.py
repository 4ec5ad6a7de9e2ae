"""On drawn pictures, whose class is that of one patch."""

import keras
import numpy as np
import pytest
from PIL import Image

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.models import backbones
from bcn_keras.models.backbones.spec import BackboneSpec, Rescaling
from bcn_keras.reports.saliency import Saliency
from tests.helpers import COLOURS, draw

SIDE, PATCH = 112, 42
BLUE, RED = 0, 2
LEFT, RIGHT = (7, 7), (63, 63)
TRAINED = {"head_epochs": 10, "val_fraction": 0.0, "sketch_dim": 256, "covariance_dim": 4}
MODELS = [
    *({"head": head, "map_stage": "last"} for head in ("average", "lrbp")),
    {"head": "fused", "map_stage": "earlier", "mirror": True},
    *({"head": head} | TRAINED for head in ("bilinear", "maclaurin", "tensor_sketch", "isqrt_cov")),
    {"head": "fisher", "head_learning_rate": 0.03} | TRAINED,
    {"head": "fc", "head_learning_rate": 3e-4} | TRAINED,
    {"head": "token", "backbone": "dinov2_small", "mirror": True},
    {"head": "fused", "backbone": "dinov2_small", "map_stage": "both", "reduced_dim": 48},
]
Y, X = np.mgrid[:PATCH, :PATCH] - PATCH // 2
PATTERNS = {"blue": Y // 5 % 2, "green": (X // 7 + Y // 7) % 2, "red": np.hypot(X, Y) // 5 % 2}


def picture(patches, seed=0):
    """Striped, chequered or ringed patches on grey clutter."""
    clutter = np.random.default_rng(seed).integers(0, 255, (SIDE // 4, SIDE // 4), np.uint8)
    pixels = np.array(Image.fromarray(clutter).resize((SIDE, SIDE)).convert("RGB"), np.float32)
    for name, (top, left) in patches.items():
        shades = 0.7 + 0.3 * PATTERNS[name][..., None]
        pixels[top : top + PATCH, left : left + PATCH] = shades * COLOURS[name]
    return pixels


def colour_detector(spec, size):
    """A backbone that is known to see nothing but colour, where a learned one sees everything."""
    pictures = keras.Input((size, size, 3))
    kernel = np.concatenate([np.eye(3) - 1 / 3, 1 / 3 - np.eye(3)], axis=1)
    starts = {
        "kernel_initializer": keras.initializers.Constant(kernel),
        "bias_initializer": keras.initializers.Constant(-0.1),
    }
    x = keras.layers.Conv2D(6, 1, activation="relu", **starts)(pictures)
    earlier = keras.layers.AveragePooling2D(7)(x)
    return keras.Model(pictures, [keras.layers.AveragePooling2D(2)(earlier), earlier], name="trunk")


def describe_detector(weights, config):
    return BackboneSpec(weights, config, colour_detector, Rescaling(1 / 64))


def heat_at(heat, corner):
    return heat[corner[0] : corner[0] + PATCH, corner[1] : corner[1] + PATCH].mean()


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("patches"), np.random.default_rng(0)
    for name in COLOURS:
        (folder / name).mkdir()
        for number in range(12):
            pixels = picture({name: rng.integers(0, SIDE - PATCH, 2)}, number + 1)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return str(folder)


@pytest.mark.parametrize("flags", MODELS, ids=lambda flags: "-".join(map(str, flags.values())))
def test_the_maps_find_the_patch_and_change_with_the_class(
    train, patches, narrow_fc, tmp_path, monkeypatch, flags
):
    monkeypatch.setitem(backbones.FAMILIES, "detector", describe_detector)
    (tmp_path / "config.json").write_text('{"model_type": "detector"}')
    usual = {"backbone": tmp_path, "image_size": SIDE, "reduced_dim": 6}
    saliency = Saliency(
        bcn_keras.load_model(train(tmp_path / "run", data=patches, **usual | flags))
    )
    pixels = picture({"red": RIGHT})
    assert saliency.logits(pixels[None]).argmax() == RED
    # The search over superpixels only calls the model, so it is the same for every head.
    slow = ["superpixel"] * (flags["head"] in ("lrbp", "token"))
    for method in ["gradcam", "gradient", "activation", *slow]:
        heat = getattr(saliency, method)(pixels, RED)
        assert heat.shape == (SIDE, SIDE)
        assert heat_at(heat, RIGHT) > 1.5 * heat.mean(), method

    both = picture({"blue": LEFT, "red": RIGHT})
    blue, red = (saliency.gradcam(both, label) for label in (BLUE, RED))
    assert heat_at(blue, LEFT) > 1.3 * heat_at(blue, RIGHT)
    assert heat_at(red, RIGHT) > 1.3 * heat_at(red, LEFT)
    if flags["head"] == "token":
        assert abs(saliency.gradient(both, BLUE) - saliency.gradient(both, RED)).max() > 0.1
        blue, red = (saliency.superpixel(both, label) for label in (BLUE, RED))
        assert heat_at(blue, LEFT) > heat_at(blue, RIGHT)
        assert heat_at(red, RIGHT) > heat_at(red, LEFT)


def test_explain_writes_each_map_inside_its_folder(train, tmp_path, caplog):
    for name, colour in zip(["$x_$", "..", "<b>"], COLOURS.values(), strict=True):
        rows = [f"{draw(tmp_path / f'{colour}{i}.png', colour, i).name!r},{name}" for i in range(3)]
        with (tmp_path / "data.csv").open("a") as file:
            file.write("\n".join(rows).replace("'", '"') + "\n")
    run = train(tmp_path / "run", data=str(tmp_path / "data.csv"))
    for place in ("in/a/..$x$.jpg", "in/b/..$x$.jpg"):
        draw(tmp_path / place, COLOURS["blue"])
    (tmp_path / "in/c.jpg").touch()

    explain, images = bcn_keras.open_run(run).explain, f"{tmp_path}/in/*/..*,{tmp_path}/in/c.jpg"
    explain(images, output=tmp_path / "out", method="all")
    written = sorted((tmp_path / "out").glob("[!.]*"))
    assert [path.name for path in written[::4]] == [f"000{i}-_x_-activation.png" for i in (1, 2)]
    assert [Image.open(path).width for path in written] == [770] * 8
    assert "c.jpg (empty file)" in caplog.text
    with pytest.raises(UserError, match="--label=wren is not among"):
        explain(images, label="wren")
