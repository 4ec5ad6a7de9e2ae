"""WebDataset's shards."""

import io
import shutil
import tarfile

import pytest

from bcn_keras import UserError
from bcn_keras.readers.reading import with_unpacked_paths
from tests.readers.reading import PETS, answers, found, put, read


def shard(file, members):
    with tarfile.open(file, "w") as tar:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return file


def test_a_folder_of_shards_has_splits_and_named_classes(tmp_path, empty_cache):
    (folder := tmp_path / "shards").mkdir()
    shard(folder / "pets-train-0000.tar", {"x/1.jpg": "", "x/1.seg.png": "", "x/1.cls": "0\n"})
    shard(folder / "pets-train-0001.tar", {"2.jpg": "", "2.cls": "1"})
    shard(folder / "pets-test-0000.tar", {"3.jpg": "", "3.cls": "0"})
    put(folder / "class_names.json", {"0": "cat", "1": "dog"})
    assert found(folder) == PETS

    records = read(folder).records()
    shutil.rmtree(empty_cache)
    assert with_unpacked_paths([x._replace(path="") for x in records]) == records


def test_one_shard_takes_its_labels_from_json_or_asks(tmp_path):
    def with_field(name):
        notes = {f"{n}.json": f'{{"{name}": "{pet}"}}' for n, pet in ((1, "cat"), (2, "dog"))}
        return shard(tmp_path / f"{name}.tar", {"1.jpg": "", "2.jpg": "", **notes})

    assert found(with_field("label")) == PETS[:2]
    assert answers(with_field("pet")) == {"--label_column=pet": ("cat", "dog")}


def test_a_folder_of_other_archives_is_not_unpacked(tmp_path, empty_cache):
    shard(tmp_path / "photos.tar", {"cat/1.jpg": "", "dog/2.jpg": ""})
    with pytest.raises(UserError, match="holds no class folders"):
        read(tmp_path)
    assert not list(empty_cache.rglob("*.jpg"))
