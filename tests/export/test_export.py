import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from PIL import Image, ImageOps
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import bcn_keras
from tests.helpers import COLOURS, draw, python, read_csv, read_json, touch

# As TF Serving loads it: through a v1 session, with neither this package nor a Keras layer.
CLIENT = """
import json, sys
sys.modules["bcn_keras"] = None
import tensorflow.compat.v1 as tf
with tf.Session(graph=tf.Graph()) as session:
    model = tf.saved_model.loader.load(session, ["serve"], sys.argv[1])
    signature = model.signature_def["serving_default"]
    pictures = [open(path, "rb").read() for path in sys.argv[2:]]
    outputs = {name: info.name for name, info in signature.outputs.items()}
    answers = session.run(outputs, {signature.inputs["image_bytes"].name: pictures})
print(json.dumps({name: value.tolist() for name, value in answers.items()}, default=bytes.decode))
"""
SOLVED = {"reduced_dim": 16, "map_stage": "both", "token_share": 0.5, "l2": 0.1}


@pytest.mark.parametrize(("backbone", "size"), [("resnet18", 64), ("dinov2_small", 28)])
def test_the_export_answers_as_the_run_does(train, tmp_path, backbone, size):
    run = train(tmp_path / "run", backbone=backbone, image_size=size, head="fused", **SOLVED)
    bcn_keras.open_run(run).export(tmp_path / "out", top_k=2)
    rows = read_csv(run / "predictions.csv")
    answers = json.loads(
        python("-c", CLIENT, tmp_path / "out/1", *(r["path"] for r in rows)).stdout
    )

    assert answers["labels"] == [[row["label"], row["label_2"]] for row in rows]
    expected = [[float(row["score"]), float(row["score_2"])] for row in rows]
    np.testing.assert_allclose(answers["scores"], expected, atol=1e-4)
    assert answers["valid"] == [True] * len(rows)
    assert answers["novel"] == [row["novel"] == "true" for row in rows]
    stored = sum(path.stat().st_size for path in (tmp_path / "out/1").rglob("*") if path.is_file())
    assert stored <= 1.1 * 4 * bcn_keras.load_model(run).count_params()


@pytest.fixture(scope="module")
def version(finished_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    (folder / "7").mkdir()
    return bcn_keras.open_run(finished_run).export(folder)


@pytest.fixture(scope="module")
def served(version):
    return tf.saved_model.load(version)


def test_a_version_appears_under_the_next_number_with_its_labels(version, finished_run):
    assert sorted(path.name for path in version.parent.iterdir()) == ["7", "8"]
    described, record = (
        read_json(version / "assets.extra/model.json"),
        bcn_keras.open_run(finished_run).record,
    )
    assert described["class_names"] == ["blue", "green", "red"]
    assert described["temperature"] == record.temperature


def test_the_warm_up_requests_fit_the_signatures_and_run(version, served):
    [graph] = SavedModel.FromString((version / "saved_model.pb").read_bytes()).meta_graphs
    warmed = set()
    for entry in tf.data.TFRecordDataset(str(version / "assets.extra/tf_serving_warmup_requests")):
        request = PredictionLog.FromString(entry.numpy()).predict_log.request
        warmed.add(name := request.model_spec.signature_name)
        signature = graph.signature_def[name]
        assert signature.method_name == "tensorflow/serving/predict"
        assert {k: v.dtype for k, v in request.inputs.items()} == {
            k: v.dtype for k, v in signature.inputs.items()
        }
        assert all(out.tensor_shape.dim[0].size == -1 for out in signature.outputs.values())
        inputs = {key: tf.constant(tf.make_ndarray(x)) for key, x in request.inputs.items()}
        assert served.signatures[name](**inputs)["valid"].numpy().all()
    assert warmed == set(served.signatures)


@pytest.mark.parametrize("order", ["<", ">"])
def test_turned_jpegs_score_as_their_upright_pixels_do(served, tmp_path, order):
    pixels = np.random.default_rng(0).integers(0, 255, (4, 5, 3), np.uint8)
    picture, files = Image.fromarray(pixels).resize((50, 40)), []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian, exif[0x0112] = order, orientation
        picture.save(tmp_path / f"{orientation}.jpg", exif=exif.tobytes())
        files.append(tmp_path / f"{orientation}.jpg")
    contents = tf.constant([file.read_bytes() for file in files])
    actual = served.signatures["serving_default"](image_bytes=contents)["scores"].numpy()
    for file, scores in zip(files, actual, strict=True):
        upright = np.asarray(ImageOps.exif_transpose(Image.open(file)))[None]
        expected = served.signatures["serving_pixels"](pixels=tf.constant(upright))["scores"][0]
        np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert np.ptp(actual[:, 0]) > 1e-2


def test_a_batch_of_mixed_good_and_bad_bytes(served, finished_run, tmp_path):
    serve = served.signatures["serving_default"]
    sizes = {"jpg": (900, 700), "png": (20, 50), "webp": (64, 64), "bmp": (33, 9), "gif": (40, 40)}
    files = [
        draw(tmp_path / f"a.{kind}", COLOURS["red"], size=size) for kind, size in sizes.items()
    ]
    good = [file.read_bytes() for file in files]
    huge = good[1][:16] + (60_000).to_bytes(4) * 2 + good[1][24:]
    bad = [b"", b"not a picture", good[0][:2000], huge]
    answers = {k: v.numpy() for k, v in serve(image_bytes=tf.constant(bad + good)).items()}
    assert answers["valid"].tolist() == [False] * 4 + [True] * 5
    assert answers["unsure"][:4].all()
    assert [bool(note) for note in answers["note"]] == [True] * 4 + [False] * 5
    assert answers["labels"][:4].tolist() == [[b""] * 3] * 4
    expected = [p.scores for p in bcn_keras.predict_files(finished_run, files)]
    np.testing.assert_allclose(answers["scores"], [(0, 0, 0)] * 4 + expected, atol=1e-4)
    assert serve(image_bytes=tf.constant(bad))["valid"].numpy().tolist() == [False] * 4


def test_load_model_and_predict_files_agree(finished_run, tmp_path):
    model = bcn_keras.load_model(finished_run)
    assert (model.class_names, model.image_size) == (["blue", "green", "red"], 32)
    picture = draw(tmp_path / "a.tiff", COLOURS["green"], size=(32, 32))
    logits = model(np.asarray(Image.open(picture), "f")[None]).numpy()[0]

    missing, green = bcn_keras.predict_files(
        finished_run, [tmp_path / "gone.jpg", picture], top_k=2
    )
    assert (missing.label, missing.error) == (None, "no such file or directory")
    assert (green.label, green.error, len(green.labels)) == ("green", None, 2)
    assert green.score == pytest.approx(
        scipy.special.softmax(logits / model.temperature).max(), abs=1e-4
    )


def test_an_empty_batch_gets_empty_answers(served):
    from_bytes = served.signatures["serving_default"](image_bytes=tf.constant([], tf.string))
    from_pixels = served.signatures["serving_pixels"](pixels=tf.zeros((0, 8, 8, 3), tf.uint8))
    assert from_bytes["scores"].shape == from_pixels["labels"].shape == (0, 3)


def test_a_full_disk_or_a_kill_leaves_the_run_usable(train, finished_run, tmp_path, monkeypatch):
    def fail(module, draft, *_):
        touch(Path(draft), "half")
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    run = shutil.copytree(finished_run, tmp_path / "run")
    monkeypatch.setattr(tf.saved_model, "save", fail)
    with pytest.raises(bcn_keras.UserError, match="No space left"):
        bcn_keras.open_run(run).export()
    touch(run, "export/.draft-killed/variables/half")
    assert not list((train(run) / "export").iterdir())
