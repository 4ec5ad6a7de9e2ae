"""ONNX and LiteRT exports."""

import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import scipy.special
from ai_edge_litert.interpreter import Interpreter

import bcn_keras
from bcn_keras.common.batches import stacked
from bcn_keras.dataset.pictures import read_pixels
from bcn_keras.export import portable
from bcn_keras.images.framing import contrast
from bcn_keras.models.backbones import describe, join
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import HEADS
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.stored_run import StoredRun
from tests.helpers import draw, normal, read_json

FORMATS = list(portable.FORMATS)
RECORD = RunRecord({}, {}, "", [], [], temperature=2.0)
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)


def run_of(model):
    return StoredRun(Path(), RECORD, RECORD.decision(None, None), model)


def assert_exact(model, name, folder):
    run = run_of(model)
    _, write, opened, *_ = portable.FORMATS[name]
    write(run, folder / "model", False)
    expected = scipy.special.softmax(model(PIXELS.astype("f")).numpy() / 2, axis=1)
    assert np.ptp(expected, axis=0).max() > 1e-3
    np.testing.assert_allclose(opened(folder / "model")(PIXELS)["scores"], expected, atol=1e-4)


@pytest.fixture
def every_head(tiny_dinov2, narrow_fc):
    """As one model, which converts several times as fast as each on its own."""
    keras.utils.set_random_seed(0)
    backbone = bcn_keras.load_backbone(tiny_dinov2, 32)
    features, logits = backbone.output, []
    for number, head in enumerate(HEADS):
        sizes = {"reduced_dim": 8, "sketch_dim": 64, "covariance_dim": 8, "gaspp_filters": 4}
        parts = Classifier.build(backbone, HEADS[head].of(sizes | {"gaspp": not number}), 3)
        parts.pooling.name, parts.scorer.name = f"pooling_{head}", f"scorer_{head}"
        logits.append(parts.scorer(parts.pooling({k: features[k] for k in parts.pooling.input})))
    return keras.Model(backbone.input, keras.ops.concatenate(logits, axis=1))


@pytest.mark.parametrize("name", FORMATS)
def test_every_head_gives_the_models_scores(every_head, name, tmp_path):
    assert_exact(every_head, name, tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_so_do_joined_mirrored_and_grouped_backbones(name, tiny_resnet, tiny_siglip, tmp_path):
    from bcn_keras.models.backbones import build_backbone

    keras.utils.set_random_seed(0)
    first, second = (build_backbone(describe(x), 32, True) for x in (tiny_resnet, str(tiny_siglip)))
    backbone = join(first, second)
    grouped = keras.layers.Conv2D(8, 1, groups=2, activation="relu")(backbone.output["map"])
    grouped = keras.layers.Conv2D(8, 3, groups=4)(grouped)
    pooled = keras.layers.GlobalAveragePooling2D()(keras.layers.BatchNormalization()(grouped))
    logits = keras.ops.concatenate([pooled, backbone.output["second_token"]], axis=1)
    assert_exact(keras.Model(backbone.input, logits), name, tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_int8_is_small_is_tried_and_knows_what_is_novel(
    finished_run, name, photos, tmp_path, caplog
):
    caplog.set_level("INFO", "bcn_keras")
    run = bcn_keras.open_run(finished_run)
    run.decision = run.decision.at_precision(0)
    folder = run.export(tmp_path / "model", format=name, int8=True)
    file = folder / portable.FORMATS[name].file
    assert set(folder.glob("[!.]*")) == {
        file,
        *(folder / x for x in ("model.json", "README.md", "client.py")),
    }
    assert read_json(folder / "model.json")["class_names"] == run.class_names
    assert file.stat().st_size < 0.5 * 4 * run.model.count_params()
    assert "On 35 pictures it agrees with the Keras model on 100.0%" in caplog.text

    pictures = [photos / "test/green/0.jpg", draw(tmp_path / "yellow.jpg", (240, 230, 20))]
    pixels = np.stack([read_pixels(str(each), run.pictures) for each in pictures]).astype(np.uint8)
    outputs = all_outputs(file, pixels)
    assert outputs["novel"].tolist() == outputs["unsure"].tolist() == [False, True]


def all_outputs(file, pixels):
    if file.suffix == ".tflite":
        return Interpreter(str(file)).get_signature_runner()(pixels=pixels)
    outputs = onnxruntime.InferenceSession(file).run(None, {"pixels": pixels})
    return dict(zip(("scores", "unsure", "novel"), outputs, strict=True))


def test_a_transformers_first_layers_are_not_rounded(tiny_dinov2, tmp_path):
    backbone = bcn_keras.load_backbone(tiny_dinov2, 32)
    kernel = backbone.get_layer("trunk").get_layer("embedding").kernel.numpy()
    run = run_of(keras.Model(backbone.input, backbone.output["mean"]))
    for name, each in portable.FORMATS.items():
        each.write(run, tmp_path / name, True)
        contents = (tmp_path / name).read_bytes()
        assert all(weight.tobytes() in contents for weight in kernel[0, 0, 0])


def test_one_that_loses_accuracy_is_kept_only_by_force(finished_run, tmp_path, monkeypatch):
    def ruined(_, path, int8):
        path.write_bytes(b"ruined")

    verdicts = {"scores": normal(1, 3), "unsure": [True], "novel": [False]}
    onnx = portable.FORMATS["onnx"]._replace(write=ruined, open=lambda _: lambda x: verdicts)
    monkeypatch.setitem(portable.FORMATS, "onnx", onnx)
    run = bcn_keras.open_run(finished_run)
    with pytest.raises(bcn_keras.UserError, match=r"\d\d\.\d\d points less.*--force"):
        run.export(tmp_path, format="onnx", int8=True)
    assert not list(tmp_path.iterdir())
    run.export(tmp_path, format="onnx", int8=True, force=True)
    assert (tmp_path / "model.onnx").read_bytes() == b"ruined"


@pytest.mark.parametrize(
    ("output", "spoil", "message"),
    [
        ("scores", np.sqrt, "scores off by"),
        ("unsure", np.logical_not, "another `unsure`"),
        ("novel", np.zeros_like, "another `novel`"),
    ],
)
def test_the_right_labels_are_not_enough(
    finished_run, output, spoil, message, tmp_path, monkeypatch
):
    run = bcn_keras.open_run(finished_run)

    def answer(pixels):
        outputs = stacked(list(run.engine(pixels))) | {"contrast": contrast(pixels)}
        verdicts = run.decision.verdicts(run.decision.evidence(outputs))
        return verdicts | {output: spoil(verdicts[output])}

    onnx = portable.FORMATS["onnx"]._replace(
        write=lambda _, x, __: x.touch(), open=lambda _: answer
    )
    monkeypatch.setitem(portable.FORMATS, "onnx", onnx)
    with pytest.raises(bcn_keras.UserError, match=rf"since it has {message}[^,]*\. Give --force"):
        run.export(tmp_path, format="onnx")


def test_int8_needs_pictures_and_no_other_file_is_replaced(finished_run, photos, tmp_path):
    run = bcn_keras.open_run(shutil.copytree(finished_run, tmp_path / "run"))
    table = run.folder / "pictures.jsonl"
    table.write_text(table.read_text().replace(".jpg", ".gone"))
    with pytest.raises(bcn_keras.UserError, match="--data"):
        run.export(format="onnx", int8=True)
    folder = run.export(format="onnx", int8=True, data=photos)
    (folder / "model.json").write_text('{"class_names": ["other"]}')
    with pytest.raises(bcn_keras.UserError, match="another model's export"):
        run.export(folder, format="litert")
    (folder / "model.json").write_text("{}")
    with pytest.raises(bcn_keras.UserError, match=r"something else.* another --export_dir"):
        run.export(folder, format="onnx")


def test_what_cannot_be_exported_says_why(finished_run, tmp_path, monkeypatch):
    run = bcn_keras.open_run(finished_run)
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    monkeypatch.setattr(portable, "MAX_BYTES", 100)
    for flags, message in [
        ({"format": "litert"}, "pip install ai-edge-litert"),
        ({"format": "onnx"}, "ends at 2 GB"),
        ({"int8": True}, "--int8 needs --format"),
    ]:
        with pytest.raises(bcn_keras.UserError, match=message):
            run.export(tmp_path, **flags)
