import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from bcn_keras.data import checking
from bcn_keras.data.conversion import to_plain_png
from bcn_keras.data.dataset import Dataset, Record
from bcn_keras.data.decoding import decode
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.sources.folders import find_pictures
from bcn_keras.data.transforms import prepare
from bcn_keras.errors import UserError
from tests.helpers import draw

full_size = tf.function(lambda c: decode(c, 10**5), [tf.TensorSpec((), tf.string)], autograph=False)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))


def check_files(paths):
    return checking.check_files(paths, checking.cache_folder("pictures"))


def encoded(picture, kind="PNG", **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("byte_order", "<>")
def test_every_orientation_as_pillow_turns_it(kind, byte_order):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian, exif[0x010F], exif[0x0112] = byte_order, "A camera", orientation
        contents = encoded(NOISE, kind, exif=exif.tobytes(), lossless=True)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(contents)))
        np.testing.assert_array_equal(full_size(contents), expected)


def test_damaged_exif_is_ignored():
    contents = encoded(NOISE, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")
    assert full_size(contents).shape == (24, 40, 3)


def test_transparency_is_laid_on_white():
    picture = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 100, 200, 128], [9, 9, 9, 255]]]))
    assert full_size(encoded(picture)).numpy().tolist() == [[[255] * 3, [127, 177, 227], [9] * 3]]


def test_real_files_decode_as_pillow_shows_them(real_data):
    paths = [str(path) for path in find_pictures(real_data / "formats")]
    assert len(paths) > 55
    for path, checked in zip(paths, check_files(paths), strict=True):
        assert not checked.problem, path
        actual = full_size(tf.io.read_file(checked.file)).numpy().astype(int)
        with Image.open(path) as picture:
            upright = ImageOps.exif_transpose(picture)
        assert actual.shape[1] / actual.shape[0] == pytest.approx(
            upright.width / upright.height, 0.01
        )
        if path.endswith("16.png"):  # The exported model reads these without a copy.
            assert abs(actual - full_size(tf.io.read_file(path)).numpy()).max() <= 1, path
        if checked.file == path and min(upright.size) <= 1024 and "transparent.gif" not in path:
            expected = Image.open(io.BytesIO(to_plain_png(tf.io.read_file(path).numpy())))
            assert abs(actual - expected).max() <= 1, path


def test_a_large_jpeg_is_decoded_at_the_smallest_scale_that_serves():
    contents = encoded(NOISE.resize((1600, 1200)), "JPEG")
    assert [decode(tf.constant(contents), side).shape[0] for side in (150, 151, 601)] == [
        150,
        300,
        1200,
    ]


def test_evaluation_takes_the_centre_as_pillow_does():
    picture = NOISE.resize((100, 64))
    pixels = prepare(tf.constant(encoded(picture)), PictureSettings(16, crop_fraction=0.5))
    expected = picture.crop((34, 16, 66, 48)).resize((16, 16), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(pixels, expected, atol=1.1)


@pytest.mark.parametrize(
    ("kind", "views"), [("none", 1), ("flip", 2), ("crop", 8), ("resized_crop", 12)]
)
def test_augmentation_is_decided_by_its_seed(kind, views):
    settings = PictureSettings(16, augmentation=kind)
    view = tf.function(lambda c, seed: prepare(c, settings, seed), autograph=False)
    contents = tf.constant(encoded(NOISE))
    first, second = (
        [view(contents, tf.constant([0, i])).numpy().tobytes() for i in range(12)] for _ in "12"
    )
    assert first == second
    assert len(set(first)) == views if views <= 2 else len(set(first)) >= views
    for size in ((1, 1), (300, 1)):
        assert view(tf.constant(encoded(NOISE.resize(size))), tf.constant([0, 0])).shape == (
            16,
            16,
            3,
        )


def test_bad_pictures_are_named_and_skipped(tmp_path, caplog):
    good = draw(tmp_path / "good.jpg").read_bytes()
    header = b"IHDR" + struct.pack(">II5B", 20_000, 20_000, 8, 2, 0, 0, 0)
    png = encoded(NOISE)
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    bad = {"empty.jpg": b"", "cut.jpg": good[:-400], "text.png": b"hello", "huge.png": huge}
    for name, contents in {**bad, "really_a_png.jpg": png}.items():
        (tmp_path / name).write_bytes(contents)
    names = [*bad, "gone.jpg", "good.jpg", "really_a_png.jpg"]
    index = Dataset.from_records(Record(str(tmp_path / name), "x") for name in names)

    assert [p.split("/")[-1] for p in checking.check_pictures(index).usable().paths] == names[-2:]
    assert all(name in caplog.text for name in ["5 of 7", "exceeds limit", *names[:-2]])
    with pytest.raises(UserError, match="5 of 7"):
        checking.check_pictures(index, strict=True)


@pytest.mark.parametrize("damaged", ["*.png", "*.sqlite"])
def test_what_is_damaged_in_the_cache_is_made_again(tmp_path, empty_cache, damaged):
    path = str(draw(tmp_path / "a.tiff"))
    [first] = check_files([path])
    copy = Path(first.file).read_bytes()
    [file] = empty_cache.glob(f"pictures/{damaged}")
    file.write_bytes(bytes(200) + file.read_bytes()[200:])
    assert list(check_files([path])) == [first]
    assert Path(first.file).read_bytes() == copy


def test_a_file_is_checked_again_only_when_it_changes(tmp_path, monkeypatch):
    path = str(draw(tmp_path / "a.jpg"))
    [first] = check_files([path])
    with monkeypatch.context() as patch:
        patch.setattr(checking, "_check", lambda *_, **__: pytest.fail("It was opened again."))
        assert list(check_files([path])) == [first]
    draw(tmp_path / "a.jpg", seed=1)
    assert next(check_files([path])).digest != first.digest
