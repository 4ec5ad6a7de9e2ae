from tests.readers.exports import boxes, labels
from tests.readers.reading import write

AS_READ = (0.1, 0.2, 0.4, 0.6)


def annotation(*names):
    corners = "<bndbox><xmin>20</xmin><ymin>20</ymin><xmax>100</xmax><ymax>80</ymax></bndbox>"
    head = f"<part><name>head</name>{corners.replace('20', '30')}</part>"
    objects = "".join(f"<object>{head}<name>{name}</name>{corners}</object>" for name in names)
    size = "<size><width>200</width><height>100</height></size>"
    return f"<annotation><filename>stale.jpg</filename>{size}{objects}</annotation>"


def test_the_devkits_layout(tmp_path, caplog):
    caplog.set_level("INFO")
    texts = {"a": annotation("fox"), "b": annotation("hare"), "c": annotation("fox")}
    texts |= {"d": annotation(), "e": "<annotation>"}
    files = {f"Annotations/{name}.xml": text for name, text in texts.items()}
    files |= {"ImageSets/Main/trainval.txt": "a\nb\nc", "ImageSets/Main/val.txt": "c"}
    write(tmp_path, [*(f"JPEGImages/{x}.jpg" for x in texts), "SegmentationClass/a.png"], files)
    assert boxes(tmp_path) == [
        ("a.jpg", "fox", AS_READ, "train"),
        ("b.jpg", "hare", AS_READ, "train"),
        ("c.jpg", "fox", AS_READ, "val"),
    ]
    assert "Annotations/e.xml: it is not valid XML" in caplog.text


def test_namesakes_in_the_splits_folders_each_get_their_own_file(tmp_path):
    files = {"train/1.xml": annotation("fox"), "train/2.xml": annotation("hare")}
    files["test/1.xml"] = annotation("hare")
    write(tmp_path, [name.replace("xml", "jpg") for name in files], files)
    found = [(name, label, split) for name, label, _, split in boxes(tmp_path)]
    assert found == [
        ("1.jpg", "hare", "test"),
        ("1.jpg", "fox", "train"),
        ("2.jpg", "hare", "train"),
    ]


def test_class_folders_go_before_a_coarser_name(tmp_path):
    files = {"collie/a.xml": annotation("dog"), "pug/b.xml": annotation("dog")}
    assert labels(write(tmp_path, ["collie/a.jpg", "pug/b.jpg"], files)) == {
        "a.jpg": "collie",
        "b.jpg": "pug",
    }


def test_a_picture_in_no_list_is_not_trained_on(tmp_path, caplog):
    files = {f"Annotations/{name}.xml": annotation("fox") for name in "abc"}
    files |= {"ImageSets/Main/train.txt": "a", "ImageSets/Main/test.txt": "b"}
    write(tmp_path, [f"JPEGImages/{name}.jpg" for name in "abc"], files)
    assert labels(tmp_path).keys() == {"a.jpg", "b.jpg"}
    assert "in none of the splits train, val and test: JPEGImages/c.jpg" in caplog.text
