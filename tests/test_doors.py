"""A photo gets one answer, by whichever way it reaches the model."""

import itertools
import shutil

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf

import bcn_keras
from bcn_keras.common.files import write_json
from bcn_keras.export.verdicts import describe_export
from bcn_keras.images.decoding import Image, decode
from tests.helpers import python, read_json
from tests.server.serving import served

TOLERANCE = 0.002  # The manual promises ten times that.
PHOTOS = (
    *("exif/Landscape_6.jpg", "exif/Portrait_8.jpg", "pillow/hopper.png", "pillow/flower.webp"),
    *("pillow/transparent.png", "pillow/transparent.gif"),
)
NO_TENSORFLOW = "import sys; sys.modules.update(tensorflow=None, keras=None, bcn_keras=None)"


@pytest.fixture(scope="module")
def exported(birds, tmp_path_factory):
    folder = tmp_path_factory.mktemp("doors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bcn_keras.reports.report.render", lambda *_: "")
        run = bcn_keras.fit(
            birds,
            folder / "run",
            backbone="resnet18",
            image_size=96,
            head="average",
            recipe="quick",
        )
        patch.setattr("bcn_keras.export.trial.MAX_PICTURES_TRIED", 2)
        for kind in ("onnx", "litert"):
            run.export(folder / "model", format=kind)
    return folder


def in_order(labels, scores):
    return [score for _, score in sorted(zip(labels, scores, strict=True))]


def predicted(run, pictures):
    return [in_order(each.labels, each.scores) for each in run.predict(pictures)]


def by_the_clients(folder, files):
    script = f"""{NO_TENSORFLOW}
import client
for name in ("model.onnx", "model.tflite"):
    model = client.load_model(name)
    for file in sys.argv[1:]:
        print(*model(client.prepare(file, client.read_description()))["scores"][0])
"""
    lines = python("-c", script, *files, cwd=folder / "model").stdout.splitlines()
    return np.array([line.split() for line in lines], float).reshape(2, len(files), -1)


@pytest.mark.parametrize(("framing", "fraction"), [("crop", 0.875), ("stretch", 1.0), ("pad", 1.0)])
def test_every_door_gives_the_same_scores(
    exported, real_data, tmp_path, monkeypatch, framing, fraction
):
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    record = read_json(tmp_path / "run/run.json")
    record["flags"] |= {"framing": framing, "crop_fraction": fraction}
    write_json(tmp_path / "run/run.json", record)
    run = bcn_keras.open_run(tmp_path / "run")
    write_json(tmp_path / "model/model.json", describe_export(run))
    files = [real_data / "formats" / name for name in PHOTOS] + sorted(
        real_data.glob("cars/images/*")
    )[:2]
    with Image.open(files[-1]) as car:
        car.save(wide := tmp_path / "wide.jpg", icc_profile=imagecodecs.cms_profile("adobergb"))
    files.append(wide)
    expected, arrays = predicted(run, files), [np.asarray(decode(str(x)).picture) for x in files]
    assert np.ptp(expected, axis=0).max() > 0.2

    monkeypatch.setattr("bcn_keras.export.trial.MAX_PICTURES_TRIED", 2)
    signatures = tf.saved_model.load(run.export()).signatures
    from_bytes = signatures["serving_default"](
        image_bytes=tf.constant([x.read_bytes() for x in files])
    )
    from_pixels = [signatures["serving_pixels"](pixels=np.stack([x, x])) for x in arrays]
    crowd = sorted(real_data.glob("satellite/**/*.jpg"))[: 250 if framing == "crop" else 20]
    assert crowd
    doors = {
        "alone": [predicted(run, file)[0] for file in files],
        "in a crowd": predicted(run, crowd + files)[len(crowd) :],
        "bytes": predicted(run, [file.read_bytes() for file in files]),
        "PIL": predicted(run, map(Image.open, files)),
        "arrays": predicted(run, arrays),
        "serve": [in_order(row["labels"], row["scores"]) for row in served(run, files)],
        "pixels": [in_order(x["labels"].numpy()[0], x["scores"].numpy()[0]) for x in from_pixels],
        **dict(zip(("ONNX", "LiteRT"), by_the_clients(tmp_path, files), strict=True)),
    }
    for door, scores in doors.items():
        np.testing.assert_allclose(scores, expected, atol=TOLERANCE, err_msg=door)
    scores = list(map(in_order, from_bytes["labels"].numpy(), from_bytes["scores"].numpy()))
    np.testing.assert_allclose(scores[:-1], expected[:-1], atol=TOLERANCE)
    assert [b"colour profile" in x for x in from_bytes["note"].numpy()] == [
        x == wide for x in files
    ]


def test_deep_pictures_keep_the_range_of_the_training_set(train, finished_run, tmp_path):
    """Only their brightness tells the classes apart, which each one's own range would hide."""

    def save(path, level, seed):
        path.parent.mkdir(parents=True, exist_ok=True)
        samples = (
            np.random.default_rng(seed).uniform(0.5 * level, level, (40, 40)).astype(np.uint16)
        )
        path.write_bytes(imagecodecs.png_encode(samples))
        return samples

    for (name, level), seed in itertools.product({"dim": 1000, "bright": 4000}.items(), range(6)):
        save(tmp_path / f"data/{name}/{seed}.png", level, seed + level)
    run = bcn_keras.open_run(train(tmp_path / "run", data=tmp_path / "data", head="average"))
    assert (run.pictures.levels, run.metrics["top1"]) == ((0, 4095), 1)
    samples = save(file := tmp_path / "new.png", 1000, 99)
    answers = run.predict([file, Image.open(file), samples, np.float32(samples)])
    assert {(each.label, each.note) for each in answers} == {("dim", None)}
    exported = tf.saved_model.load(run.export()).signatures["serving_default"]
    scores = [
        *exported(image_bytes=tf.constant([file.read_bytes()]))["scores"],
        *(x.scores for x in answers),
    ]
    np.testing.assert_allclose(scores, [answers[0].scores] * 5, atol=1e-4)
    [(pixels, _)] = bcn_keras.load_dataset(tmp_path / "data", image_size=16, augmentation="none")
    assert np.mean(pixels) == pytest.approx(0.75 * 2500 / 4095 * 255, abs=2)
    assert "brightest pixel" in bcn_keras.open_run(finished_run).predict(file)[0].note
