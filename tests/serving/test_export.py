import json

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from PIL import Image

import bcn_keras
from bcn_keras.runs.loading import Run
from bcn_keras.serving.saved_model import export
from tests.helpers import COLOURS, draw, python, read_csv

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


@pytest.mark.parametrize(("backbone", "size"), [("resnet18", 64), ("dinov2_small", 28)])
def test_the_export_answers_as_the_run_does(train, tmp_path, backbone, size):
    run = train(tmp_path / "run", backbone=backbone, image_size=size, head="fused", reduced_dim=16)
    python(
        "-m", "bcn_keras.export", f"--workdir={run}", f"--export_dir={tmp_path}/out", "--top_k=2"
    )
    rows = read_csv(run / "predictions.csv")
    answers = json.loads(
        python("-c", CLIENT, tmp_path / "out/1", *(r["path"] for r in rows)).stdout
    )

    assert answers["labels"] == [[row["label"], row["label_2"]] for row in rows]
    expected = [[float(row["score"]), float(row["score_2"])] for row in rows]
    np.testing.assert_allclose(answers["scores"], expected, atol=1e-4)
    assert answers["valid"] == [True] * len(rows)
    stored = sum(path.stat().st_size for path in (tmp_path / "out/1").rglob("*") if path.is_file())
    assert stored <= 1.1 * 4 * bcn_keras.load_model(run).count_params()


def test_a_batch_of_mixed_good_and_bad_bytes(finished_run, tmp_path):
    (tmp_path / "7").mkdir()
    version = export(Run.open(finished_run), tmp_path, top_k=5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["7", "8"]
    model = tf.saved_model.load(version)
    serve = model.signatures["serving_default"]

    sizes = {"jpg": (900, 700), "png": (20, 50), "webp": (64, 64), "bmp": (33, 9), "gif": (40, 40)}
    files = [
        draw(tmp_path / f"a.{kind}", COLOURS["red"], size=size) for kind, size in sizes.items()
    ]
    good = [file.read_bytes() for file in files]
    bad = [b"", b"not a picture", good[0][:2000], good[1][:200]]
    answers = {k: v.numpy() for k, v in serve(image_bytes=tf.constant(bad + good)).items()}
    assert answers["valid"].tolist() == [False] * 4 + [True] * 5
    assert answers["unsure"][:4].all()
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
