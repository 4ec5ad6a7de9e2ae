"""The public benchmarks' archives, and the sets of TensorFlow Datasets."""

import json
import shutil

import numpy as np
import pytest

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import size_of
from bcn_keras.images.decoding import decode, read_file
from bcn_keras.readers.layouts.benchmarks import BENCHMARKS
from bcn_keras.readers.layouts.tfds import class_order
from tests.helpers import COLOURS, draw, touch
from tests.readers.reading import PETS, PETS_WITH_VAL, found, read, write


def class_of(dataset, path):
    """Returns the class of the picture at `path`."""
    return dataset.class_names[dataset.labels[list(dataset.paths).index(str(path))]]


@pytest.mark.parametrize(
    ("folder", "sizes", "picture", "name"),
    [
        (
            "cub200",
            (5994, 5794, 200),
            "images/001.Black_footed_Albatross/Black_Footed_Albatross_0046_18.jpg",
            "001.Black_footed_Albatross",
        ),
        ("cars", (8144, 8041, 196), "cars_train/00001.jpg", "Audi TTS Coupe 2012"),
        ("aircraft", (6667, 3333, 100), "data/images/1514522.jpg", "707-320"),
        (
            "iNaturalist18",
            (0, 24426, 8142),
            "train_val2018/Insecta/673/cb75e788cfe2bfe52485a7d146bf1494.jpg",
            "Pilocrocis ramentalis",
        ),
    ],
)
def test_the_real_lists(real_data, folder, sizes, picture, name):
    root = real_data / "annotations" / folder
    dataset = read(root)
    assert (
        len(dataset.split("train")),
        len(dataset.split("test")),
        len(dataset.class_names),
    ) == sizes
    assert class_of(dataset, root / picture) == name


def test_an_archive_is_found_in_the_folder_that_it_unpacks_to(real_data, tmp_path):
    shutil.copytree(real_data / "annotations/cub200", tmp_path / "CUB_200_2011")
    assert len(read(tmp_path)) == 11788


@pytest.mark.parametrize("fold", range(1, 11))
def test_dtd_trains_on_one_part_of_each_fold(tmp_path, fold):
    (tmp_path / "labels").mkdir()
    for number in range(1, 11):
        for part in ("train", "val", "test"):
            (tmp_path / f"labels/{part}{number}.txt").write_text(
                f"woven/{part}{number}.jpg\r\n\r\n"
            )
    dataset = read(tmp_path, fold=fold)
    assert list(dataset.split("train").paths) == [f"{tmp_path}/images/woven/train{fold}.jpg"]
    assert (len(dataset.split("test")), dataset.class_names) == (2, ("woven",))


def test_inaturalists_official_json(tmp_path):
    for part in ("train", "val"):
        images = [{"id": i, "file_name": f"train_val2018/{part}{i}.jpg"} for i in (7, 8)]
        notes = [{"image_id": 8, "category_id": 0}, {"image_id": 7, "category_id": 1}]
        (tmp_path / f"{part}2018.json").write_text(
            json.dumps({"images": images, "annotations": notes})
        )
    assert class_of(read(tmp_path), tmp_path / "train_val2018/val7.jpg") == "0001"
    (tmp_path / "categories.json").write_text(
        '[{"id": 0, "name": "Oak"}, {"id": 1, "name": "Elm"}]'
    )
    assert class_of(read(tmp_path).split("test"), tmp_path / "train_val2018/val7.jpg") == "Elm"


def test_inaturalist_2021(tmp_path):
    species = {"cat": "04001_Animalia_Felis_catus", "dog": "04002_Animalia_Canis_familiaris"}
    parts = {"train": "train_mini", "val": "val"}
    paths = {n: f"{parts[split]}/{species[label]}/{n}" for n, label, split in PETS_WITH_VAL}
    files = {
        f"{part}.json": {
            "categories": [{"id": name, "name": name} for name in species],
            "images": [{"id": n, "file_name": paths[n]} for n, _, s in PETS_WITH_VAL if s == split],
            "annotations": [{"image_id": n, "category_id": label} for n, label, _ in PETS],
        }
        for split, part in parts.items()
    }
    write(tmp_path, [*paths.values(), "public_test/9.jpg"], files)
    assert found(tmp_path) == [(n, species[label], split) for n, label, split in PETS_WITH_VAL]
    assert found(tmp_path / "train_mini.json") == PETS[:2]


def test_tiny_imagenet(tmp_path):
    pictures = ["train/n01/images/1.jpg", "train/n02/images/2.jpg", "val/images/3.jpg"]
    files = {
        "val/val_annotations.txt": "3.jpg\tn01\t0\t0\t63\t63\n",
        "words.txt": "n01\tcat, true cat\nn02\tdog\nn03\tbird\n",
    }
    write(tmp_path / "tiny-imagenet-200", [*pictures, "test/images/9.jpg"], files)
    assert found(tmp_path) == PETS


def test_places365(tmp_path):
    files = {
        "categories_places365.txt": "/c/cat 0\n/d/dog 1\n",
        "places365_train_standard.txt": "/c/cat/1.jpg 0\n/d/dog/2.jpg 1\n",
        "places365_val.txt": "3.jpg 0\n",
    }
    write(tmp_path, ["data_256/c/cat/1.jpg", "data_256/d/dog/2.jpg", "val_256/3.jpg"], files)
    assert found(tmp_path) == PETS
    listed = found(tmp_path / "places365_train_standard.txt")
    assert listed == [("1.jpg", "0", "train"), ("2.jpg", "1", "train")]


@pytest.mark.parametrize("archive", BENCHMARKS, ids=lambda archive: archive.folder)
def test_a_missing_or_partial_archive_says_what_to_download(tmp_path, archive):
    root = tmp_path / "data" / archive.folder
    with pytest.raises(UserError, match="Download") as raised:
        read(root)
    assert archive.download in str(raised.value)
    assert str(root) in str(raised.value)

    marker = root / archive.markers[0].replace("*", "test")
    marker.parent.mkdir(parents=True)
    marker.write_text("half a")
    touch(root, archive.required_pattern.replace("*", "a"))
    with pytest.raises(UserError, match=f"looks like {archive.name}"):
        read(root)


@pytest.mark.parametrize("hides_test_labels", [False, True])
def test_a_real_tfds_builder(tfds, tmp_path, hides_test_labels):
    class Swatches(tfds.core.GeneratorBasedBuilder):
        name = f"swatches{int(hides_test_labels)}"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=COLOURS),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            sizes = {"train": 3, "validation": 2, "test": 1}
            return {name: self._generate_examples(name, n) for name, n in sizes.items()}

        def _generate_examples(self, split, count):
            for name in ("blue", "red"):
                for i in range(count):
                    label = -1 if hides_test_labels and split == "test" else name
                    path = draw(tmp_path / f"{name}{i}.png", COLOURS[name], i)
                    yield f"{name}{i}", {"image": path, "label": label}

    dataset = read(f"tfds:{Swatches.name}")
    sizes = [len(dataset.split(name)) for name in ("train", "val", "test")]
    assert sizes == ([6, 0, 4] if hides_test_labels else [6, 4, 2])
    for path, label in zip(dataset.paths, dataset.labels, strict=True):
        colour = np.asarray(decode(path).picture).mean(axis=(0, 1))
        assert colour.argmax() == np.argmax(COLOURS[dataset.class_names[label]])
    assert class_order(Swatches.name) == list(COLOURS)


def test_tfds_is_read_from_its_shards_in_its_own_order(
    tfds, train, tmp_path, empty_cache, monkeypatch
):
    class Sharded(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=COLOURS)
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(range(400)),
                "test": self._generate_examples(range(400, 420)),
            }

        def _generate_examples(self, numbers):
            for number in numbers:
                name = list(COLOURS)[number % 3]
                suffix = ("jpg", "png", "bmp")[number // 3 % 3]
                path = draw(tmp_path / f"{number}.{suffix}", COLOURS[name], number)
                yield number, {"image": path, "label": name}

    builder = Sharded()
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(num_shards=18, try_download_gcs=False)
    )
    examples = builder.as_dataset("train", decoders={"image": tfds.decode.SkipDecoding()})
    paths = read("tfds:sharded").split("train").paths
    assert list(map(read_file, paths)) == [example["image"].numpy() for example in examples]
    assert size_of(empty_cache) < size_of(tmp_path / "tfds") / 20

    in_memory = next(iter(bcn_keras.load_dataset("tfds:sharded", "test", 16)))
    monkeypatch.setattr("bcn_keras.training.input.sources.MAX_DECODED_BYTES", 0)
    np.testing.assert_array_equal(
        next(iter(bcn_keras.load_dataset("tfds:sharded", "test", 16)))[0], in_memory[0]
    )
    run = train(tmp_path / "run", data="tfds:sharded", recipe="none", epochs=2, image_size=16)
    moved = (tmp_path / "tfds").rename(tmp_path / "moved")
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(moved))
    assert bcn_keras.evaluate_run(run)["top1"] == 1
