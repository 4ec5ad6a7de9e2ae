"""Files, folders, patterns and lists as `--images`."""

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import list_images
from tests.helpers import touch


def paths(settings):
    """Returns the paths of the pictures that the options give."""
    return [picture.path for picture in list_images(settings)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Makes a folder with a few pictures and other files the working directory."""
    touch(tmp_path, "in/a, b.JPG", "in/deep/c.png", "in/._c.png", "in/notes.doc", "d.jpg")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ("in", ["in/a, b.JPG", "in/deep/c.png"]),
        ("in/a, b.JPG", ["in/a, b.JPG"]),
        ("d.jpg, in/deep,gone.jpg", ["d.jpg", "in/deep/c.png", "gone.jpg"]),
        ("**/*.png", ["in/deep/c.png"]),
    ],
)
def test_files_folders_and_patterns(folder, images, expected):
    assert paths(ImagesOptions(images)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "a, b.JPG\r\n\r\ndeep\\c.png\r\n",
        '"a, b.JPG"\n"deep/c.png"\n',
        '\ufeffFile Name\n"a, b.JPG"\ndeep/c.png',
        "Survey 7\n\nsite;Path;species;class\n1;a, b.JPG;;\n;;;\n2;deep/c.png;wren;Aves\n",
        "a, b.JPG\twren\ndeep/c.png\trobin\n",
    ],
)
def test_lists(folder, text):
    (folder / "in/list.csv").write_text(text)
    assert paths(ImagesOptions("in/list.csv")) == ["in/a, b.JPG", "in/deep/c.png"]


def test_a_list_of_ids_with_an_image_root(folder):
    (folder / "ids.csv").write_text("image_id,note\nc,blurred\n")
    settings = ImagesOptions("ids.csv", image_root="in")
    assert paths(settings) == [f"{folder}/in/deep/c.png"]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("", "is missing"),
        ("nowhere", "does not exist"),
        ("empty", "no pictures"),
        ("x.csv", "--path_c"),
    ],
)
def test_refusals(folder, images, message):
    (folder / "empty").mkdir()
    (folder / "x.csv").write_text("one,two\n1,2\n")
    with pytest.raises(UserError, match=message):
        list_images(ImagesOptions(images))


@pytest.mark.parametrize("start", ["", "/media/card/"])
def test_another_cameras_picture_of_the_same_name_is_not_taken(folder, start):
    touch(folder, "north/IMG_1.JPG")
    (folder / "list.txt").write_text(f"{start}north/IMG_1.JPG\n{start}south/IMG_1.JPG\n")
    north, south = paths(ImagesOptions("list.txt", image_root="north"))
    assert north == f"{folder}/north/IMG_1.JPG"
    assert south.endswith("south/IMG_1.JPG")


def test_a_name_that_is_lost_beside_its_list_is_not_sought_elsewhere(folder):
    (folder / "list.txt").write_text("d.jpg\nc.png\n")
    assert paths(ImagesOptions(f"{folder}/list.txt")) == [f"{folder}/d.jpg", f"{folder}/c.png"]
