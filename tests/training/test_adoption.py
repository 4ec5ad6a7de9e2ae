"""A user's own model, from `model.fit` to a run."""

import shutil

import keras
import keras_hub
import numpy as np
import pytest
from keras import layers

import bcn_keras
from bcn_keras.dataset.pictures import read_pixels
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.layers import BCNRegularizer
from bcn_keras.models import adopted
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import Average, Token
from bcn_keras.reports.saliency import Saliency
from tests.helpers import COLOURS, draw, draw_classes, normal, read_json

PIXELS = 128 + 50 * normal(2, 32, 32, 3)


class Doubled(keras.Layer):
    def call(self, x):
        return 2 * x


@keras.saving.register_keras_serializable("tests")
class Whole(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = by_colour(side=None)

    def call(self, x):
        return self.inner(x)


def by_colour(*last, side=32, channels=3, classes=3):
    """It is right on the drawn pictures, with no training."""
    scaling = layers.Normalization(mean=[0.0] * channels, variance=[255.0**2] * channels)
    steps = [keras.Input((side, side, channels)), scaling, layers.RandomFlip()]
    steps += [layers.Conv2D(9, 1, activation="relu"), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([*steps, layers.Dense(classes), *last])
    if channels == classes == 3:
        kernel = np.tile(np.eye(3)[::-1], 3)[None, None]
        steps[3].kernel.assign(kernel)
        model.layers[len(steps) - 1].kernel.assign(np.tile(np.eye(3), (3, 1)))
    return model


@pytest.fixture(scope="module")
def data(photos, tmp_path_factory):
    folder = shutil.copytree(photos, tmp_path_factory.mktemp("data") / "photos")
    draw_classes(folder / "val", dict.fromkeys(COLOURS, 8), seed=2)
    return folder


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("bcn_keras.reports.report.render", lambda *_: "")


def test_it_gives_a_whole_run_and_changes_no_weight(data, tmp_path):
    model = by_colour(BCNRegularizer())
    before = model.get_weights()
    keras.config.set_dtype_policy("mixed_float16")
    try:
        run = bcn_keras.adopt(model, data, tmp_path / "run", framing="stretch")
        folders = [run.export(format=name) for name in ("saved_model", "onnx", "litert")]
        assert keras.config.dtype_policy().name == "mixed_float16"
    finally:
        keras.config.set_dtype_policy("float32")
    assert all(any(folder.iterdir()) for folder in folders)
    for weights in (model.get_weights(), run.model.get_weights()):
        assert all(np.array_equal(*pair) for pair in zip(before, weights, strict=True))

    files = sorted(data.glob("val/*/*.jpg"))
    logits = model(np.stack([read_pixels(str(x), run.pictures) for x in files]) * 1.0).numpy()
    held_out = HeldOut(logits, np.repeat(range(3), 8), np.full(24, 1 / 24))
    assert run.record.temperature == pytest.approx(fit_temperature(held_out), rel=1e-2)
    expected = keras.ops.softmax(logits / run.record.temperature).numpy().max(axis=1)
    assert [x.score for x in run.predict(files)] == pytest.approx(expected, abs=1e-4)
    assert (run.metrics["split"], run.metrics["top1"], run.metrics["caveats"]) == ("test", 1, [])
    assert run.evaluate()["top1"] == 1
    assert run.predict(draw(tmp_path / "yellow.jpg", (240, 230, 20)))[0].novel
    assert len(run.explain(files[0], output=tmp_path / "maps", method="all")) == 4
    assert "Your own model at 32 px" in (run.folder / "report.html").read_text()
    with pytest.raises(bcn_keras.UserError, match="adopt it again"):
        bcn_keras.fit(data, tmp_path / "more", add_to=run.folder)


def test_with_no_val_split_it_calibrates_on_nothing_and_says_so(photos, tmp_path, no_report):
    by_colour().save(file := tmp_path / "own.keras")
    for _ in range(2):
        run = bcn_keras.fit(photos, tmp_path / "run", model=file)
    assert (run.record.temperature, run.record.calibrated_on) == (1, None)
    assert "not calibrated" in run.metrics["caveats"][0]
    assert f"--model={file}" in (run.folder / "run.flags").read_text()

    (other := by_colour()).layers[-1].kernel.assign(np.roll(np.tile(np.eye(3), (3, 1)), 1, 1))
    with pytest.raises(bcn_keras.UserError, match="another run: its model is another"):
        bcn_keras.adopt(other, photos, run.folder)
    bcn_keras.adopt(other, photos / "train", tmp_path / "mixed_up")
    metrics = read_json(tmp_path / "mixed_up/metrics.json")
    assert metrics["split"] == "train"
    assert "only 0% of its own training pictures" in metrics["caveats"][0]


def test_a_model_of_a_class_of_ones_own_works_in_that_script(data, tmp_path, no_report, caplog):
    (model := Whole())(PIXELS)
    run = bcn_keras.adopt(model, data, tmp_path, image_size=32)
    assert run.metrics["top1"] == 1
    assert Saliency(run.model).gradcam(PIXELS[0]).max() == 1
    assert "Only a script that defines Whole" in caplog.text


def own_softmax():
    model = by_colour()
    odds = keras.ops.exp(model.outputs[0])
    return keras.Model(model.inputs[0], odds / keras.ops.sum(odds, axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (lambda: by_colour(classes=4), {}, "has 4 outputs.* 3 classes: blue, green, red"),
        (lambda: by_colour(layers.Softmax()), {}, "ends in a softmax"),
        (lambda: by_colour(layers.Activation("sigmoid")), {}, "ends in a sigmoid"),
        (own_softmax, {}, "gives probabilities"),
        (lambda: by_colour(Doubled()), {}, "holds Doubled, which is no layer"),
        (lambda: by_colour(layers.Lambda(lambda x: x)), {}, "holds a Lambda layer"),
        (lambda: by_colour(layers.Reshape((3, 1))), {}, "one logit for each class"),
        (lambda: by_colour(channels=1), {}, "square RGB pictures"),
        (lambda: by_colour(side=None), {}, "any size. Give the --image_size"),
        (by_colour, {"image_size": 64}, "differs from the model's 32"),
        (by_colour, {"val_fraction": 0.1}, "that the model has trained on"),
        (by_colour, {"epochs": 1}, "leave out --epochs"),
        (keras.Sequential, {}, "not built"),
        (lambda: "missing.keras", {}, "missing.keras is no file"),
        (lambda: None, {}, "must be a keras.Model"),
    ],
)
def test_what_cannot_be_adopted_says_why(photos, tmp_path, make, flags, message):
    with pytest.raises(bcn_keras.UserError, match=message):
        bcn_keras.adopt(make(), photos, tmp_path / "run", **flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("backbone", "feature", "vector"),
    [
        ("tiny_resnet", "mean", "vector"),
        ("tiny_dinov2", "token", "token"),
        ("tiny_siglip", "token", "token"),
    ],
)
def test_the_map_and_the_vector_are_found_inside_nested_models(backbone, feature, vector, request):
    backbone = bcn_keras.load_backbone(request.getfixturevalue(backbone), 32)
    pixels = keras.Input((32, 32, 3))
    dropped = layers.Dropout(0.5)(backbone(pixels)[feature], training=True)
    own = Classifier.build(backbone, Token() if feature == "token" else Average(), 3)
    head = own.scorer.get_layer("linear")
    model = keras.Model(pixels, head(dropped))
    classifier = adopted.as_classifier(adopted.copied(model), 32)
    features, found = backbone(PIXELS), classifier.backbone(PIXELS)
    np.testing.assert_allclose(found[vector], features[feature], atol=1e-5)
    np.testing.assert_allclose(found["logits"], head(features[feature]), atol=1e-4)
    assert found["map"].shape == features["map"].shape
    pictures = PIXELS + np.linspace(-100, 100, 32, dtype="f")[:, None]
    heats = [
        [each.gradcam(pictures[0], label) for label in range(3)]
        for each in (Saliency(x.as_model()) for x in (classifier, own))
    ]
    assert np.max(heats[0]) == 1
    np.testing.assert_allclose(*heats, atol=1e-3)


def test_a_kerashub_classifier_keeps_its_preprocessing(tiny_resnet):
    converter = keras_hub.layers.ResNetImageConverter((32, 32), [0.01, 0.02, 0.03], offset=-1)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    backbone = keras_hub.models.Backbone.from_preset(tiny_resnet)
    model = keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor)
    whole = adopted.with_preprocessing(adopted.copied(model))
    logits = adopted.as_classifier(whole, adopted.input_side(whole)).as_model()(PIXELS)
    np.testing.assert_allclose(logits, model.predict(PIXELS, verbose=0), atol=1e-4)
