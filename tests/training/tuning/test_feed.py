"""A stage's input from files: resuming, files that change, and a device that has to wait."""

import dataclasses
import re
import shutil
import time

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import bcn_keras
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.images.augmentation import AugmentationSpec
from bcn_keras.images.framing import PictureSpec
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from bcn_keras.training.input import sources
from bcn_keras.training.recipe.stages import FullStage
from bcn_keras.training.tuning import input_meter, loop
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.feed import Feed
from bcn_keras.training.tuning.sampling import Sampler
from bcn_keras.training.tuning.step import Stage
from tests.helpers import draw, draw_classes, read_csv, retag

EVERYTHING = AugmentationSpec("resized_crop", rand_augment=9, random_erasing=0.5)


@pytest.fixture(autouse=True)
def _from_files(monkeypatch):
    monkeypatch.setattr(sources, "MAX_DECODED_BYTES", 0)


def stage_on(folder, **options):
    """Each picture is a class of its own, so a label tells the row."""
    pictures = check_pictures(read_dataset(DataOptions(str(folder))))
    pipeline = InputPipeline.of_pictures(pictures, PictureSpec(16), Workers())
    sampler = Sampler(np.arange(len(pictures)), batch_size=4, seed=3)
    spec = FullStage(batch_size=4, **options)
    return Stage(spec, pipeline, PictureSpec(16), sampler, model=None, loss=None, optimizer=None)


def take(feed, steps):
    passes = [batch for _ in range(steps) for batch in feed.take()]
    return [np.concatenate(part) for part in zip(*passes, strict=True)]


def test_neither_a_restart_nor_more_passes_change_the_batches(tmp_path):
    stage = stage_on(draw_classes(tmp_path, {"red": 6, "blue": 4}), augmenting=EVERYTHING)
    in_two = dataclasses.replace(stage, spec=dataclasses.replace(stage.spec, accumulation_steps=2))
    with Feed(stage, 0) as whole, Feed(in_two, 4) as resumed:
        (pixels, rows), (later_pixels, later_rows) = take(whole, 8), take(resumed, 4)
    np.testing.assert_array_equal(rows[:12], stage.sampler.epoch(0).ravel())
    np.testing.assert_array_equal(later_rows, rows[16:])
    np.testing.assert_array_equal(later_pixels, pixels[16:])
    assert len(np.unique(pixels, axis=0)) == 32


def test_a_picture_that_goes_or_changes_is_passed_over_but_half_of_them_are_not(tmp_path, caplog):
    stage = stage_on(draw_classes(tmp_path / "a", {"blue": 4, "red": 4}))
    with Feed(stage, 0) as feed:
        (tmp_path / "a/blue/1.jpg").unlink()
        draw(tmp_path / "a/red/1.jpg", seed=9)
        retag(tmp_path / "a/red/3.jpg", "xmp", "exif")
        take(feed, 10)  # They may have been read already.
        assert np.bincount(take(feed, 2)[1]).tolist() == [1, 0, 2, 1, 1, 0, 2, 1]
        assert sorted(re.findall(r"(\w+/\d).jpg has gone", caplog.text)) == ["blue/1", "red/1"]
        shutil.rmtree(tmp_path / "a")
        with pytest.raises(bcn_keras.UserError, match="has changed while the job ran"):
            take(feed, 20)


def test_a_damaged_copy_is_made_again(tmp_path, empty_cache):
    stage = stage_on(
        draw_classes(tmp_path / "a", {"red": 4}), augmenting=AugmentationSpec(shrink_to=20)
    )
    with Feed(stage, 0) as feed:
        expected, _ = take(feed, 2)
    next(empty_cache.glob("copies/*/*/*")).write_bytes(b"cut short")
    with Feed(stage, 0) as feed:
        np.testing.assert_array_equal(take(feed, 2)[0], expected)


def test_a_job_finishes_though_pictures_go_while_it_trains(train, photos, tmp_path, monkeypatch):
    data, record_epoch = shutil.copytree(photos, tmp_path / "photos"), Checkpointer.record_epoch

    def delete_and_record(*arguments):
        for name in ("train/blue/0.jpg", "test/red/0.jpg"):
            (data / name).unlink(missing_ok=True)
        record_epoch(*arguments)

    monkeypatch.setattr(Checkpointer, "record_epoch", delete_and_record)
    run = bcn_keras.open_run(train(tmp_path / "run", data=data, recipe="none", epochs=4))
    assert (run.metrics["num_images"], run.metrics["left_out"]["unreadable"]) == (34, 1)
    assert "2 pictures have gone" in "".join(run.metrics["caveats"])
    assert len(read_csv(run.folder / "predictions.csv")) == 34
    table = run.dataset()
    assert table.seen_by[table.paths == str(data / "train/blue/0.jpg")] == ["backbone"]


def logged(run, name):
    events = EventAccumulator(str(run / "tensorboard")).Reload().Tensors(f"full/{name}")
    return [float(tf.make_ndarray(event.tensor_proto)) for event in events]


def test_a_slow_input_is_measured_and_named(train, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(input_meter, "MIN_SECONDS_WAITED", 0)
    fetch = Feed._fetch
    monkeypatch.setattr(Feed, "_fetch", lambda *arguments: time.sleep(0.3) or fetch(*arguments))
    run = train(tmp_path, recipe="none", epochs=1, image_size=16)
    [share], [speed] = logged(run, "input_wait_share"), logged(run, "pictures_per_second")
    assert (0.1 < share <= 1, 0 < speed < 8 / 0.2) == (True, True)
    assert len(re.findall(r"waits for its input \d+% .* --shrink_to", caplog.text)) == 1


def test_the_loop_waits_for_the_device_only_now_and_then(train, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_REVIEWS", 3600)
    monkeypatch.setattr(Feed, "is_ready", True)
    make_step, events = loop.make_step, []

    @dataclasses.dataclass
    class OnTheDevice:
        result: tf.Tensor

        def numpy(self):
            events.append("r")
            return self.result.numpy()

    def watched(stage):
        step = make_step(stage)
        return lambda *arguments: events.append("S") or OnTheDevice(step(*arguments))

    monkeypatch.setattr(loop, "make_step", watched)
    train(tmp_path, recipe="none", epochs=2)
    assert "".join(events) == "Sr" + "SSSSrrrr" + "SSSSSrrrrr"
