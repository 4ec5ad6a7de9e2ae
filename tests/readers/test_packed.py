"""Archives as `--data`."""

import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.readers.layouts import packed
from tests.readers.reading import PETS, answers, found, read, write

PATHS = [f"pets/{split}/{label}/{name}" for name, label, split in PETS]


def zipped(folder, names):
    """Writes an archive with five bytes under each name, and returns its path."""
    with zipfile.ZipFile(folder / "pets.zip", "w") as archive:
        for name in names:
            archive.writestr(name, "12345")
    return folder / "pets.zip"


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_as_its_folder(tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "pets", kind, write(tmp_path / "in", PATHS))
    assert found(archive) == PETS


def test_archives_from_windows_and_macos(tmp_path):
    names = [path.replace("/", "\\") for path in PATHS]
    assert found(zipped(tmp_path, [*names, "__MACOSX/pets/train/cat/._1.jpg"])) == PETS


def test_an_archive_is_unpacked_again_only_when_it_changes(tmp_path, empty_cache):
    archive = zipped(tmp_path, PATHS)
    assert read(archive).paths.tolist() == read(archive).paths.tolist()
    assert len(list(empty_cache.glob("unpacked/*"))) == 1
    assert found(zipped(tmp_path, PATHS[:2])) == PETS[:2]


@pytest.mark.parametrize("name", ["../1.jpg", "a\\..\\..\\1.jpg", "{}/1.jpg", "C:/1.jpg"])
def test_nothing_lands_outside_its_folder(tmp_path, empty_cache, name):
    with pytest.raises(UserError, match="outside its folder"):
        read(zipped(tmp_path, [*PATHS, name.format(tmp_path)]))
    assert list(tmp_path.rglob("*.jpg")) == []


def test_links_are_left_out(tmp_path, caplog):
    (write(tmp_path, [*PATHS, "other/4.jpg"]) / "pets/train/bird").symlink_to(tmp_path / "other")
    with tarfile.open(tmp_path / "pets.tar", "w") as archive:
        archive.add(tmp_path / "pets", "pets")
    assert found(tmp_path / "pets.tar") == PETS
    assert "links or devices: pets/train/bird" in caplog.text


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 14), ("MAX_FILES", 2)])
def test_limits(tmp_path, empty_cache, monkeypatch, limit, value):
    monkeypatch.setattr(packed, limit, value)
    with pytest.raises(UserError, match="over the limit"):
        read(zipped(tmp_path, PATHS))
    assert list(empty_cache.glob("unpacked/*")) == []


def test_half_a_download(tmp_path):
    archive = zipped(tmp_path, PATHS)
    archive.write_bytes(archive.read_bytes()[:100])
    with pytest.raises(UserError, match="Download it again"):
        read(archive)


def test_what_has_changed_in_the_cache_is_unpacked_again(tmp_path, empty_cache):
    archive = zipped(tmp_path, PATHS)
    first, second, _ = map(Path, read(archive).paths)
    first.write_text("54321")
    second.unlink()
    assert [Path(path).read_text() for path in read(archive).paths] == ["12345"] * 3


def test_a_question_names_the_tables_inside_the_archive(tmp_path):
    files = {f"{name}.csv": f"path,label\n1.jpg,{name}\n2.jpg,dog\n" for name in ("ape", "cat")}
    write(tmp_path / "in/set", ["1.jpg", "2.jpg"], files)
    archive = shutil.make_archive(tmp_path / "my pets", "zip", tmp_path / "in")
    assert answers(archive) == {
        f"--data='set/{name}.csv' --image_root='{archive}'": (name, "dog")
        for name in ("ape", "cat")
    }
    assert read(f"{archive}/set/cat.csv").record(0).archive == (archive, "set/1.jpg")
