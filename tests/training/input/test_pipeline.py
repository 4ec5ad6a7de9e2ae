"""The tf.data pipeline, through `load_dataset`, on a set in memory and on one in files."""

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import bcn_keras
from bcn_keras.dataset.pictures import read_pixels
from bcn_keras.images.framing import PictureSpec, seen_part
from bcn_keras.readers.walk import find_pictures
from bcn_keras.training.input import copies, sources
from bcn_keras.training.input.windows import draw_windows
from tests.helpers import draw, draw_classes


@pytest.fixture(params=["memory", "files"])
def tier(request, monkeypatch):
    if request.param == "files":
        monkeypatch.setattr(sources, "MAX_DECODED_BYTES", 0)
    return request.param


@pytest.fixture
def _from_files(monkeypatch):
    monkeypatch.setattr(sources, "MAX_DECODED_BYTES", 0)


def ramps(width, height):
    """Red tells a pixel's column, and green its row."""
    columns, rows = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.dstack([columns, rows, 0 * rows + 99]).round().astype(np.uint8))


def one_picture_twice(folder, picture, name="a.jpg", **settings):
    for label in "ab":
        (folder / label).mkdir(parents=True, exist_ok=True)
        picture.save(folder / label / name, **settings)
    return folder


def views(folder, epochs, **flags):
    batches = bcn_keras.load_dataset(folder, **{"image_size": 32} | flags).repeat(epochs)
    return np.concatenate([pixels for pixels, _ in batches])


def save_every_kind(folder):
    """The same scene in files that TensorFlow reads rightly, and in those that it does not."""
    folder.mkdir(parents=True)
    scene, turned = ramps(90, 60), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    scene.save(folder / "plain.jpg", quality=98)
    scene.save(folder / "progressive.jpg", quality=98, progressive=True)
    scene.save(folder / "plain.png")
    scene.convert("L").save(folder / "grey.jpg")
    scene.convert("P").save(folder / "palette.png")
    scene.rotate(90, expand=True).save(folder / "turned.jpg", quality=98, exif=turned)
    scene.rotate(90, expand=True).save(folder / "turned.png", exif=turned)
    scene.convert("CMYK").save(folder / "cmyk.jpg", quality=98)
    Image.merge("RGBA", [*scene.split(), scene.split()[0]]).save(folder / "alpha.png")
    Image.fromarray(np.asarray(scene)[..., 0] * np.uint16(257)).save(folder / "deep.png")
    for suffix in ("tif", "bmp", "gif", "webp"):
        scene.save(folder / f"other.{suffix}")
    (folder / "unended.jpg").write_bytes((folder / "plain.jpg").read_bytes()[:-2])
    return sorted(folder.iterdir())


@pytest.mark.parametrize("framing", ["crop", "stretch", "pad"])
def test_outside_training_the_pixels_are_those_that_predict_sees(tmp_path, tier, framing):
    draw_classes(tmp_path / "train", {"red": 1, "blue": 1})
    files = save_every_kind(tmp_path / "test/red")
    flags = {"framing": framing, "crop_fraction": 0.9, "value_range": "0,65535"}
    expected = [read_pixels(str(file), PictureSpec(32, **flags)) for file in files]
    np.testing.assert_array_equal(views(tmp_path, 1, split="test", **flags), expected)


def test_so_are_those_of_real_cameras_and_editors(real_data, tmp_path, tier):
    files = list(find_pictures(real_data / "formats"))
    rows = [f"{file},{number % 2}\n" for number, file in enumerate(files)]
    (tmp_path / "list.csv").write_text("path,label\n" + "".join(rows))
    flags = {"value_range": "0,65535"}
    loaded = views(tmp_path / "list.csv", 1, augmentation="none", **flags).astype(np.uint8)
    expected = [read_pixels(str(file), PictureSpec(32, **flags)) for file in files]
    assert len(files) > 20
    assert sorted(map(np.ndarray.tobytes, loaded)) == sorted(map(np.ndarray.tobytes, expected))


def test_every_kind_of_file_is_cropped_as_a_viewer_shows_it(tmp_path, tier):
    files = save_every_kind(tmp_path / "kinds")
    (tmp_path / "list.csv").write_text("path,label\n" + "".join(f"{x},{x.name}\n" for x in files))
    flags = {"framing": "stretch", "crop_fraction": 0.999, "value_range": "0,65535"}
    [(batch, labels)] = bcn_keras.load_dataset(tmp_path / "list.csv", image_size=32, **flags)
    for pixels, label in zip(batch.numpy(), labels, strict=True):
        expected = read_pixels(str(files[label]), PictureSpec(32, **flags))
        error = min(np.abs(view - expected).mean() for view in (pixels, np.fliplr(pixels)))
        assert error < (6 if files[label].name == "palette.png" else 3), files[label].name


def test_a_box_is_all_that_is_seen(tmp_path, tier):
    ramps(256, 256).save(tmp_path / "a.png")
    rows = ["path,label,x,y,width,height", "a.png,left,0,0,64,64", "a.png,right,192,192,64,64"]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    batches = bcn_keras.load_dataset(tmp_path / "list.csv", image_size=16)
    for pixels, label in batches.unbatch():
        assert set(np.unique(pixels[..., :2] // 64)) == {3 * int(label)}


@pytest.mark.parametrize(
    ("kind", "count"), [("none", 1), ("flip", 2), ("turn", 8), ("crop", 30), ("resized_crop", 110)]
)
def test_augmentation_is_decided_by_its_seed(tmp_path, tier, kind, count):
    one_picture_twice(tmp_path, Image.open(draw(tmp_path / ".hidden.png", size=(99, 64))))
    first, again, other = (views(tmp_path, 60, augmentation=kind, seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    distinct = len(np.unique(first, axis=0))
    assert distinct == count if count <= 8 else distinct >= count
    assert np.array_equal(first, other) == (kind == "none")


@pytest.mark.parametrize("size", [(1, 1), (300, 1), (2, 900)], ids=str)
@pytest.mark.parametrize("framing", ["stretch", "pad"])
def test_the_thinnest_pictures_fill_the_square(tmp_path, tier, size, framing):
    one_picture_twice(tmp_path, Image.new("L", size, 77))
    assert np.all(views(tmp_path, 3, augmentation="resized_crop", framing=framing) == 77)


@pytest.mark.usefixtures("_from_files")
def test_a_jpeg_that_is_decoded_at_a_smaller_scale_shows_the_same_crop(tmp_path):
    """The crops span all four scales. A PNG has only one."""
    scene = ramps(400, 300)
    as_jpeg = one_picture_twice(tmp_path / "jpeg", scene, quality=98)
    as_png = one_picture_twice(tmp_path / "png", scene, "a.png")
    jpeg, png = (views(folder, 40, augmentation="resized_crop") for folder in (as_jpeg, as_png))
    assert np.abs(jpeg - png).mean(axis=(1, 2, 3)).max() < 5
    assert png[..., 0].mean(axis=(1, 2)).std() > 20


@pytest.mark.parametrize("side", [40, 64, 80, 100, 120, 190, 700])
@pytest.mark.usefixtures("_from_files")
def test_the_quick_resizing_keeps_about_as_much_detail_as_pillows(tmp_path, side):
    """Noise shows it best: skipped pixels would leave it strong, and blur would wipe it out."""
    noise = np.random.default_rng(0).integers(0, 256, (side, side), np.uint8)
    one_picture_twice(tmp_path, Image.fromarray(noise), quality=100)
    ours = views(tmp_path, 1, augmentation="flip", image_size=64)[0]
    pillows = read_pixels(str(tmp_path / "a/a.jpg"), PictureSpec(64))
    assert 0.8 < ours.std() / pillows.std() < 1.55
    assert abs(ours.mean() - pillows.mean()) < 0.5


SIZES = st.lists(st.tuples(st.integers(1, 5000), st.integers(1, 5000)), min_size=1, max_size=9)
SPECS = st.builds(
    PictureSpec,
    framing=st.sampled_from(["crop", "stretch", "pad"]),
    crop_fraction=st.floats(0.1, 1),
)


@given(SIZES, SPECS, st.sampled_from(["none", "crop", "resized_crop"]), st.integers(0, 2**31))
def test_a_window_lies_in_its_picture(sizes, spec, kind, seed):
    windows = draw_windows(tf.constant(sizes), spec, kind, tf.constant([seed, 0], tf.int64)).numpy()
    assert (windows >= (0, 0, 1, 1)).all()
    assert (windows[:, :2] + windows[:, 2:] <= sizes).all()
    if kind == "none":
        corners = [[left, top, left + width, top + height] for top, left, height, width in windows]
        assert corners == [list(seen_part(size[::-1], spec)) for size in sizes]


@pytest.mark.parametrize("resampling", ["bilinear", "bicubic", "lanczos"])
def test_training_enlarges_with_the_runs_own_filter(tmp_path, tier, resampling):
    picture = Image.open(draw(tmp_path / ".hidden.png", size=(12, 12)))
    one_picture_twice(tmp_path, picture, "a.png")
    [view, _] = views(tmp_path, 1, crop_fraction=0.999, resampling=resampling)
    for name in ("bilinear", "bicubic", "lanczos"):
        expected = picture.resize((32, 32), Image.Resampling[name.upper()])
        error = min(np.abs(pixels - expected).mean() for pixels in (view, np.fliplr(view)))
        assert (error < 0.5) == (name == resampling)


def test_pad_and_crop_shifts_by_up_to_four_pixels_over_black(tmp_path, tier):
    picture = Image.open(draw(tmp_path / ".hidden.png", size=(32, 32)))
    one_picture_twice(tmp_path, picture, "a.png")
    padded = np.pad(picture, [(4, 4), (4, 4), (0, 0)])
    crops = [padded[top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    expected = {view.tobytes() for crop in crops for view in (crop, np.fliplr(crop))}
    seen = views(tmp_path, 900, augmentation="pad_crop").astype(np.uint8)
    assert {view.tobytes() for view in seen} == expected


def test_resized_crops_have_the_published_distribution():
    rng, expected = np.random.default_rng(0), []
    while len(expected) < 4000:
        area, aspect = rng.uniform(0.08, 1) * 800 * 600, (4 / 3) ** rng.uniform(-1, 1)
        height, width = round((area / aspect) ** 0.5), round((area * aspect) ** 0.5)
        if height <= 600 and width <= 800:
            expected.append((rng.integers(601 - height), rng.integers(801 - width), height, width))
    sizes, seed = tf.constant([[600, 800]] * 4000), tf.constant([0, 0], tf.int64)
    drawn = draw_windows(sizes, PictureSpec(), "resized_crop", seed).numpy()
    assert scipy.stats.ks_2samp(drawn, expected).pvalue.min() > 0.001


def test_no_step_of_the_graph_calls_python(photos, tier):
    batches = bcn_keras.load_dataset(photos, image_size=32, rand_augment=9, random_erasing=0.5)
    graph = tf.compat.v1.GraphDef.FromString(batches._as_serialized_graph().numpy())
    operators = {node.op for function in graph.library.function for node in function.node_def}
    assert ("DecodeAndCropJpeg" in operators) == (tier == "files")
    assert not [operator for operator in operators if "PyFunc" in operator]
    assert next(iter(batches))[0].shape == (32, 32, 32, 3)


@pytest.mark.usefixtures("_from_files")
def test_only_what_tensorflow_would_misread_is_copied_and_only_once(
    tmp_path, empty_cache, monkeypatch
):
    files = save_every_kind(tmp_path / "photos/a")
    draw(tmp_path / "photos/b/0.jpg")
    first = views(tmp_path / "photos", 1)
    assert len([*empty_cache.glob("copies/*/*/*")]) == len(files) - 5
    monkeypatch.setattr(copies, "open_picture", None)
    np.testing.assert_array_equal(views(tmp_path / "photos", 1), first)


@pytest.mark.usefixtures("_from_files")
def test_shrunk_copies_are_read_in_place_of_large_pictures(tmp_path, empty_cache):
    photos = one_picture_twice(tmp_path / "photos", ramps(400, 300))
    draw(photos / "b/small.jpg")
    whole, shrunk = (views(photos, 5, shrink_to=side) for side in (None, 60))
    [copy] = empty_cache.glob("copies/*/*/*")
    assert Image.open(copy).size == (80, 60)
    assert 0 < np.abs(whole - shrunk).mean() < 3


def test_drop_remainder_gives_only_full_batches(photos):
    usual, full = (
        bcn_keras.load_dataset(photos, image_size=16, batch_size=16, drop_remainder=drop)
        for drop in (False, True)
    )
    assert ([len(labels) for _, labels in usual], len(usual)) == ([16, 16, 6], 3)
    assert ([len(labels) for _, labels in full], len(full)) == ([16, 16], 2)
    assert full.element_spec[0].shape == (16, 16, 16, 3)
    with pytest.raises(bcn_keras.UserError, match="no batch of 64 from 38"):
        bcn_keras.load_dataset(photos, batch_size=64, drop_remainder=True)
