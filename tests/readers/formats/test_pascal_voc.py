from tests.readers.exports import boxes, labels
from tests.readers.reading import answers, write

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


def test_a_difficult_object_is_trained_on_and_never_scored(tmp_path):
    difficult = annotation("fox").replace("</object>", "<difficult>1</difficult></object>")
    texts = {"a": difficult, "b": annotation("hare")}
    files = {f"{split}/{name}.xml": texts[name] for split in ("train", "test") for name in texts}
    write(tmp_path, [name.replace("xml", "jpg") for name in files], files)
    found = [(label, split) for _, label, _, split in boxes(tmp_path)]
    assert found == [("hare", "test"), ("fox", "train"), ("hare", "train")]
    assert labels(tmp_path / "train") == {"b.jpg": "hare"}  # Here the folds would score it.


def with_heads(folder, lists, masks):
    breeds = {"pug_1": 1, "pug_2": 1, "manx_1": 2, "shiba_inu_1": 3}
    lines = [f"{stem} {number} {number % 2} 1\n" for stem, number in breeds.items()]
    files = {f"annotations/{name}.txt": "".join(lines[part]) for name, part in lists.items()}
    files |= {"annotations/xmls/pug_1.xml": annotation("dog")}
    files |= {"annotations/xmls/manx_1.xml": annotation("cat")}
    pictures = [f"images/{stem}.jpg" for stem in breeds]
    return write(folder, pictures + [f"annotations/{masks}/{stem}.png" for stem in breeds], files)


def test_oxford_pets_is_read_by_its_breeds(tmp_path):
    with_heads(tmp_path, {"trainval": slice(1, None), "test": slice(1)}, "trimaps")
    assert boxes(tmp_path) == [
        ("manx_1.jpg", "manx", (), "train"),
        ("pug_1.jpg", "pug", (), "test"),
        ("pug_2.jpg", "pug", (), "train"),
        ("shiba_inu_1.jpg", "shiba_inu", (), "train"),
    ]


def test_a_list_that_says_more_than_the_boxes_is_offered_beside_them(tmp_path):
    offered = answers(with_heads(tmp_path, {"list": slice(None)}, "masks"))
    assert offered["--label_column=name"] == ("cat", "dog")
    assert ("1", "2", "3") in offered.values()
