import pytest
from PIL import Image, PngImagePlugin

from bcn_keras.common.errors import UserError
from bcn_keras.inference.decision import Prediction
from bcn_keras.season.sidecars import write_keywords
from tests.readers.albums import KINDS, RIGHT, album, packet, photo
from tests.readers.exports import labels, records
from tests.readers.reading import answers, put, read


def test_keywords_in_the_photo_or_in_either_sidecar(tmp_path):
    album(tmp_path, ["birds|heron", "birds|egret", "", ""])
    put(tmp_path / "1.jpg.xmp", packet("mammals|stoat", tree="digiKam:TagsList"))
    put(tmp_path / "2.XMP", packet("mammals", "mammals|vole", "darktable|format|jpg"))
    assert [(each.label, each.lineage) for each in records(tmp_path)] == [
        ("heron", ("birds",)),
        ("stoat", ("mammals",)),
        ("vole", ("mammals",)),
    ]


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "avif"])
def test_keywords_in_other_kinds_of_file(tmp_path, suffix):
    for kind in KINDS[:2]:
        xmp, text = packet(kind).encode(), PngImagePlugin.PngInfo()
        text.add_itxt("XML:com.adobe.xmp", xmp)
        file = tmp_path / f"{kind[0]}.{suffix}"
        Image.new("RGB", (8, 8)).save(file, xmp=xmp, pnginfo=text, tiffinfo={700: xmp})
    assert labels(tmp_path) == {f"b.{suffix}": "heron", f"m.{suffix}": "stoat"}


def test_places_people_and_ratings_are_no_labels(tmp_path):
    for i, kind in enumerate(KINDS):
        town = ["Leeds", "York"][i // 3]
        others = [f"Places|UK|{i % 2}", f"People|{'AB'[i % 2]}", f"{i % 5} stars", town, "holiday"]
        path = tmp_path / f"2024-05-0{1 + i % 2}/{i}.jpg"
        photo(path, packet(kind, *others, attributes=f'ps:City="{town}"'))
    assert labels(tmp_path) == RIGHT


@pytest.mark.parametrize(
    ("kinds", "others", "flag"),
    [
        (KINDS, ["Moor|Ford", "Moor|Ridge"], "birds,mammals"),
        ([*RIGHT.values()], ["Ford", "Ridge"], "heron,stoat,vole"),
        ([f"My|Seen|{x}" for x in KINDS], ["My|Moor|Ford", "My|Moor|Ridge"], "My|Seen"),
    ],
)
def test_several_kinds_of_keywords_are_a_question_that_its_flag_settles(
    tmp_path, kinds, others, flag
):
    album(tmp_path, [f"{kind},{others[i // 3]}" for i, kind in enumerate(kinds)])
    with pytest.raises(UserError, match="gives Ford, Ridge") as question:
        read(tmp_path)
    assert f"--keywords={flag}   gives heron, stoat, vole" in str(question.value).replace("'", "")
    assert labels(tmp_path, keywords=flag) == RIGHT
    with pytest.raises(UserError, match="--keywords=fish is on no photo"):
        read(tmp_path, keywords="fish")


@pytest.mark.parametrize(
    "keywords", [["Ford", "Ridge"] * 3, ["Moor|Ford", "Moor|Ridge"] * 3, KINDS]
)
def test_class_folders_whose_photos_carry_keywords_are_class_folders(tmp_path, keywords):
    album(tmp_path, keywords, place=lambda i: "ABC"[i % 3])
    assert labels(tmp_path) == {f"{i}.jpg": "ABC"[i % 3] for i in range(6)}


def test_species_that_cut_across_the_folders_are_a_question(tmp_path):
    album(tmp_path, KINDS, place=lambda i: ["Ford", "Ridge"][i // 3])
    with pytest.raises(UserError, match=r"--keywords=birds,mammals +gives .*\n  --class_depth=1"):
        read(tmp_path)
    assert labels(tmp_path, keywords="birds,mammals") == RIGHT
    assert read(tmp_path, class_depth=1).class_names == ("Ford", "Ridge")


def test_what_predict_has_written_is_never_a_label(tmp_path):
    album(tmp_path, [*KINDS, "", ""])
    put(tmp_path / "1.jpg.xmp", packet(KINDS[1]))
    put(tmp_path / "7.jpg.xmp", packet())
    guess = Prediction("", ("vole",), (0.5,), unsure=True)
    write_keywords([(str(path), guess) for path in tmp_path.glob("*.jpg")])
    assert "vole" in (tmp_path / "6.jpg.xmp").read_text()
    assert labels(tmp_path) == labels(tmp_path, keywords="heron,stoat,vole") == RIGHT


def test_a_table_goes_before_keywords_and_a_damaged_sidecar_is_named(tmp_path, caplog):
    put(album(tmp_path, KINDS) / "5.jpg.xmp", "<x:xmp")
    assert len(labels(tmp_path)) == 5
    assert "cannot be read: " in caplog.text
    put(tmp_path / "labels.csv", "path,label\n0.jpg,cat\n1.jpg,dog\n")
    assert labels(tmp_path) == {"0.jpg": "cat", "1.jpg": "dog"}


def test_machine_tags_give_latin_names_under_their_ranks(tmp_path):
    taxa = [("Aves", "Parus", "major"), ("Aves", "Picus", "major"), ("Mammalia", "Lynx", "lynx")]
    tags = [
        f'taxonomy:class={group},taxonomy:genus={genus},"taxonomy:species={epithet}",geo:id={i}'
        for i, (group, genus, epithet) in enumerate(2 * taxa)
    ]
    found = records(album(tmp_path, tags))
    assert [x.label for x in found] == 2 * ["Parus major", "Picus major", "Lynx lynx"]
    assert found[0].lineage[-2:] == ("Aves", "Parus")


def test_flat_keywords_of_groups_and_of_species_are_offered_apart(tmp_path):
    album(tmp_path, 2 * ["bird,heron", "bird,tit", "mammal,stoat", "beetles,weevil", "frog"])
    assert set(answers(tmp_path).values()) == {
        ("beetles", "bird", "mammal"),
        ("frog", "heron", "stoat", "tit", "weevil"),
    }
