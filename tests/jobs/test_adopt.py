"""A user's own model, from `model.fit` to a run."""

import shutil

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bcn_keras
from bcn_keras.cli import flags
from bcn_keras.dataset.pictures import read_pixels
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.layers import BCNRegularizer
from bcn_keras.models import adopted
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import Average, Token
from bcn_keras.reports.saliency import Saliency
from bcn_keras.training.recipe.options import TrainOptions
from tests.helpers import COLOURS, draw, draw_classes, normal, python, read_json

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

    other = red_first()
    names = ["red", "blue", "green"]
    with pytest.raises(bcn_keras.UserError, match="another run: its model is another"):
        bcn_keras.adopt(other, photos, run.folder, class_names=names)
    bcn_keras.adopt(other, photos / "train", tmp_path / "mixed_up", class_names=sorted(names))
    metrics = read_json(tmp_path / "mixed_up/metrics.json")
    assert metrics["split"] == "train"
    assert "answers contradict this order" in metrics["caveats"][0]
    assert "only 0% of its own training pictures" in metrics["caveats"][1]


def red_first():
    """Its outputs are red, blue and green."""
    model = by_colour()
    model.layers[-1].kernel.assign(np.roll(np.tile(np.eye(3), (3, 1)), 1, 1))
    return model


def test_an_order_that_the_answers_contradict_is_refused(photos, tmp_path):
    with pytest.raises(bcn_keras.UserError, match="output 1 for blue, output 2 for green"):
        bcn_keras.adopt(red_first(), photos, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_names_in_the_models_order_hold_at_every_door(data, tmp_path, tiny_resnet):
    names = ["red", "blue", "green"]
    run = bcn_keras.adopt(red_first(), data, tmp_path / "run", class_names=["Red", *names[1:]])
    assert (run.class_names, run.record.class_counts) == (names, [4, 24, 10])
    assert (run.metrics["top1"], run.evaluate(data)["top1"], run.evaluate()["top1"]) == (1, 1, 1)
    assert run.metrics["per_class"]["red"]["training_images"] == 4
    new = draw_classes(tmp_path / "new", {"red": 3, "green": 1}, seed=31)
    assert [answer.label for answer in run.predict(new)] == ["green", "red", "red", "red"]
    counts = {row["label"]: row["count"] for row in run.count(new, tmp_path / "counts.csv")}
    assert counts == {"blue": 0, "green": 1, "red": 3}
    served = tf.saved_model.load(run.export()).signatures["serving_default"]
    assert (
        served(image_bytes=tf.io.read_file(str(new / "red/0.jpg"))[None])["labels"][0, 0] == "red"
    )
    student = run.distill(tmp_path / "student", backbone=tiny_resnet, image_size=32, epochs=9)
    assert student.metrics["per_class"]["red"]["training_images"] == 4
    assert student.metrics["balanced_accuracy"] > 0.9

    given = flags.parse(TrainOptions, [f"--flagfile={run.folder / 'run.flags'}"])
    again = bcn_keras.fit(**given, workdir=tmp_path / "again")
    assert (again.class_names, again.metrics["top1"]) == (names, 1)


@pytest.mark.parametrize(
    ("make", "names"), [(red_first, ["red", "blue", "green"]), (by_colour, sorted(COLOURS))]
)
def test_a_tfds_set_has_its_own_order_or_load_datasets(
    photos, tmp_path, no_report, tfds, make, names
):
    class Colours(tfds.core.GeneratorBasedBuilder):
        name = f"{names[0]}_first"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=["red", "blue", "green"])
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {split: self._generate_examples(split) for split in ("train", "test")}

        def _generate_examples(self, split):
            for path in photos.glob(f"{split}/*/*.jpg"):
                yield str(path), {"image": path, "label": path.parent.name}

    run = bcn_keras.adopt(make(), f"tfds:{Colours.name}", tmp_path / "run")
    assert (run.class_names, run.metrics["top1"]) == (names, 1)


def test_the_names_may_include_classes_that_the_data_lacks(photos, tmp_path, no_report):
    data = shutil.copytree(photos, tmp_path / "data", ignore=shutil.ignore_patterns("blue"))
    run = bcn_keras.adopt(red_first(), data, tmp_path / "run", class_names=["red", "blue", "green"])
    assert (run.record.class_counts, run.metrics["top1"]) == ([4, 0, 10], 1)


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_one_output_is_the_second_classs_logit(photos, tmp_path, no_report, activation):
    data = shutil.copytree(photos, tmp_path / "data", ignore=shutil.ignore_patterns("green"))
    model = by_colour(layers.Dense(1, activation))
    model.layers[-1].kernel.assign([[-1.0], [0.0], [1.0]])
    run = bcn_keras.adopt(model, data, tmp_path / "run")
    files = [str(data / f"test/{name}/0.jpg") for name in ("blue", "red")]
    output = model(np.stack([read_pixels(file, run.pictures) for file in files]) * 1.0).numpy()
    of_red = output[:, 0] if activation else 1 / (1 + np.exp(-output[:, 0]))
    blue, red = run.predict(files)
    assert (blue.label, red.label) == ("blue", "red")
    assert [1 - blue.score, red.score] == pytest.approx(of_red, abs=1e-4)
    assert all(any(run.export(format=name).iterdir()) for name in ("saved_model", "onnx", "litert"))


def test_a_model_that_is_built_on_a_runs_output_is_adopted(finished_run, photos, tmp_path):
    base = bcn_keras.load_model(finished_run)
    keras.utils.clear_session()  # As in a new script, whose first `mean` is named like the run's.
    model = keras.Model(base.input, layers.Rescaling(2.0)(base.output))
    run = bcn_keras.adopt(model, photos, tmp_path / "run")
    np.testing.assert_allclose(run.model(PIXELS), 2 * base(PIXELS), atol=1e-4)
    assert run.metrics["top1"] == bcn_keras.open_run(finished_run).metrics["top1"]
    assert any(run.export().iterdir())


GROUPED = """
import sys, keras, tensorflow as tf, bcn_keras
from keras import layers
stack = [keras.Input((32, 32, 3)), layers.Rescaling(1 / 255), layers.Conv2D(8, 4, 4)]
stack += [layers.Conv2D(8, 3, groups=8, activation="relu"), layers.Conv2D(8, 3, groups=2)]
stack += [layers.BatchNormalization(), layers.ReLU(), layers.GlobalAveragePooling2D()]
model = keras.Sequential([*stack, layers.Dense(3)])
run = bcn_keras.adopt(model, sys.argv[1], sys.argv[2], class_names=["blue", "green", "red"])
photo = sys.argv[1] + "/test/red/0.jpg"
served = tf.saved_model.load(run.export()).signatures["serving_default"]
print(served(image_bytes=tf.io.read_file(photo)[None])["scores"][0, 0].numpy())
print(run.predict(photo)[0].score)
"""


def test_grouped_convolutions_need_no_onednn(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    served, predicted = python("-c", GROUPED, photos, tmp_path / "run").stdout.split()
    assert float(served) == pytest.approx(float(predicted), abs=1e-2)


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
        (lambda: by_colour(classes=4), {}, "tells 4 classes apart.* 3 classes: blue, green, red"),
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
        (by_colour, {"class_names": ["red", "green"]}, "lacks these classes.*: blue"),
        (by_colour, {"class_names": ["red", "Red", "blue", "green"]}, "repeats red"),
        (by_colour, {"class_names": "missing.txt"}, "--class_names=missing.txt is not a file"),
        (lambda: by_colour(layers.Dense(1)), {}, "tells 2 classes apart"),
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
    classifier = adopted.as_classifier(adopted.saved_and_reloaded(model), 32)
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
    whole = adopted.with_preprocessing(adopted.saved_and_reloaded(model))
    logits = adopted.as_classifier(whole, adopted.input_side(whole)).as_model()(PIXELS)
    np.testing.assert_allclose(logits, model.predict(PIXELS, verbose=0), atol=1e-4)
