"""CVAT's own XML."""

import pytest

from bcn_keras import UserError
from tests.readers.exports import boxes, labels, listed
from tests.readers.reading import read, write

IMAGES = """
<image id="0" name="a.jpg" subset="Train" width="200" height="100">
  <tag label="fox" source="manual"><attribute name="age">young</attribute></tag></image>
<image id="1" name="day 2/b.jpg" subset="Test" width="200" height="100">
  <box label="owl" xtl="20" ytl="10" xbr="120" ybr="60"/>
  <polygon label="fox" points="0,0;100,10;50,100"/><points label="eye" points="3,4"/></image>
<image id="2" name="c.jpg" subset="Train"><tag label="owl" source="auto"/></image>
"""


def export(folder, body=IMAGES):
    pictures = ["images/a.jpg", "images/day 2/b.jpg", "images/c.jpg"]
    text = f"<annotations><version>1.1</version>{body}</annotations>"
    return write(folder, pictures, {"annotations.xml": text})


@pytest.mark.parametrize("given", ["", "annotations.xml"])
def test_tags_and_shapes_that_a_person_has_made_are_the_labels(tmp_path, given):
    assert boxes(export(tmp_path) / given) == [
        ("a.jpg", "fox", (), "train"),
        ("b.jpg", "fox", (0, 0, 0.5, 1), "test"),
        ("b.jpg", "owl", (0.1, 0.1, 0.5, 0.5), "test"),
    ]
    assert labels(tmp_path / given, label_column="age") == {"a.jpg": "young"}
    assert len(listed(tmp_path / given)) == 4


def test_a_video_is_refused_with_the_export_that_works(tmp_path):
    with pytest.raises(UserError, match='Export it again as "CVAT for images"'):
        read(export(tmp_path, '<track id="0" label="fox"/>'))
