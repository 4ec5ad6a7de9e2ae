"""`--sort_into` and `--xmp`."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.inference.decision import Prediction
from bcn_keras.readers.formats.xmp import keywords_of
from bcn_keras.readers.walk import find_files
from bcn_keras.season.sidecars import write_keywords
from bcn_keras.season.sorting import folder_names, sort_into
from tests.helpers import COLOURS, draw
from tests.readers.reading import read

SIDECAR = """<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- mine -->
 <r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <r:Description r:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"/>
  <r:Description r:about="" xmlns:d="http://purl.org/dc/elements/1.1/"
    xmlns:digiKam="http://www.digikam.org/ns/1.0/">
   <d:subject><r:Bag><r:li>Holiday</r:li><r:li>fox</r:li></r:Bag></d:subject>
   <digiKam:TagsList><r:Seq><r:li>Trips/Holiday</r:li></r:Seq></digiKam:TagsList>
  </r:Description>
 </r:RDF>
</x:xmpmeta>
<?xpacket end="w"?>"""


def answer(label, unsure=False, novel=False):
    return Prediction("", (label,), unsure=unsure, novel=novel)


def files_in(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in find_files(folder)}


def keywords(file, field="subject"):
    return [x.text for x in ElementTree.parse(file).findall(f".//{{*}}{field}/*/{{*}}li")]


@pytest.mark.parametrize("copy", [False, True])
def test_predict_files_the_photos_and_changes_none(finished_run, tmp_path, copy):
    for seed, name in enumerate(("a/1.jpg", "b/1.jpg")):
        draw(tmp_path / "in" / name, COLOURS["red"], seed)
    draw(tmp_path / "in/grey.jpg")
    (tmp_path / "in/broken.jpg").touch()
    run, before = bcn_keras.open_run(finished_run), files_in(tmp_path / "in")
    flags = {"xmp": True, "copy": copy, "target_precision": 0}
    for _ in range(2):
        run.write_predictions(
            tmp_path / "in", tmp_path / "o.csv", sort_into=tmp_path / "out", **flags
        )
    assert before.items() <= files_in(tmp_path / "in").items()
    assert {(Path(name).parent.name, x) for name, x in files_in(tmp_path / "out").items()} == {
        *(("red", before[name]) for name in ("a/1.jpg", "b/1.jpg")),
        ("unsure", before["grey.jpg"]),
    }
    [unsure] = tmp_path.glob("out/unsure/[01].??_grey.jpg")
    assert unsure.is_symlink() != copy
    sidecars = {x.name: keywords(x) for x in tmp_path.glob("in/**/*.xmp")}
    assert sidecars == {"1.jpg.xmp": ["red"], "grey.jpg.xmp": ["unsure"]}
    with pytest.raises(UserError, match="lies in --images"):
        run.write_predictions(tmp_path / "in", tmp_path / "o.csv", sort_into=tmp_path / "in/sorted")


def test_a_folder_that_holds_another_sort_is_left_as_it_is(tmp_path):
    photo, out = str(draw(tmp_path / "1.jpg")), tmp_path / "out"
    sort_into(out, [(photo, answer("fox", unsure=True))], copies=True)
    with pytest.raises(UserError, match=r"holds unsure/fox/0\.00_1\.jpg"):
        sort_into(out, [(photo, answer("cat"))], copies=True)
    (out / "unsure/fox/0.00_1.jpg").write_bytes(b"edited")
    with pytest.raises(UserError, match="not of this sort"):
        sort_into(out, [(photo, answer("fox", unsure=True))], copies=True)
    assert files_in(out) == {"unsure/fox/0.00_1.jpg": b"edited"}


def test_a_sorted_folder_gives_labels_only_when_the_user_says_so(finished_run, tmp_path):
    out, photos = (
        tmp_path / "project/out",
        [str(draw(tmp_path / f"{i}.jpg", seed=i)) for i in (0, 1)],
    )
    sort_into(out, list(zip(photos, map(answer, ["fox", "owl"]), strict=True)), copies=False)
    for data in (out, out.parent):
        with pytest.raises(UserError, match=r"hold a model's guesses(.|\n)*--class_depth=\d"):
            read(data)
    with pytest.raises(UserError, match="hold a model's guesses"):
        bcn_keras.fit(out / "fox", tmp_path / "run", add_to=finished_run)
    assert read(out, class_depth=1).class_names == ("fox", "owl")
    assert len(bcn_keras.open_run(finished_run).predict(out)) == 2


@given(st.sets(st.text(min_size=1)))
@example(
    {"..", "../up", "/etc", "a/b", "a%2Fb", "Fox", "fox", "Unsure", "NUL.txt", "é" * 300, "a."}
)
def test_each_class_gets_one_plain_folder_of_its_own(labels):
    names = folder_names(labels | {"Great tit"})
    assert names["Great tit"] == "Great tit"
    assert len({name.casefold() for name in names.values()} - {"unsure", "nul.txt"}) == len(names)
    for name in names.values():
        assert Path(name).parts == (name,)
        assert name == name.strip(".")
        assert len(name.encode()) <= 255


def test_a_sidecar_keeps_what_it_holds_and_a_later_model_takes_back_only_its_own(tmp_path):
    photo, label = str(draw(tmp_path / "1.jpg")), "<a/b> & é"
    (sidecar := tmp_path / "1.jpg.xmp").write_text(SIDECAR)
    write_keywords([(photo, answer(label, unsure=True)), (photo, answer("fox"))])
    assert keywords(sidecar) == ["Holiday", "fox", label, "unsure"]
    assert keywords(sidecar, "TagsList") == ["Trips/Holiday", "<a∕b> & é", "unsure"]
    write_keywords([(photo, answer("cat"))])
    assert keywords(sidecar) == ["Holiday", "fox", "cat"]
    assert keywords(sidecar, "TagsList") == ["Trips/Holiday", "cat"]
    assert all(x in sidecar.read_text() for x in ('xmp:Rating="4"', "<!-- mine -->", "<?xpacket"))


def test_a_raw_files_sidecar_gets_them_too_and_a_damaged_one_is_left(tmp_path, caplog):
    (tmp_path / "1.CR3").touch()
    (tmp_path / "1.jpg.xmp").write_text(SIDECAR[:-60])
    write_keywords([(str(draw(tmp_path / "1.jpg")), answer("fox"))])
    assert keywords(tmp_path / "1.xmp") == ["fox"]
    assert (tmp_path / "1.jpg.xmp").read_text() == SIDECAR[:-60]
    assert "1 sidecars are left as they were" in caplog.text


@pytest.fixture
def photo(tmp_path):
    return str(draw(tmp_path / "1.jpg"))


@pytest.fixture
def sidecar(photo):
    return Path(f"{photo}.xmp")


def edit(sidecar, old, new):
    """As a program does, which leaves our own fields as they are. They come after its lists."""
    text = sidecar.read_text()
    assert old in text
    sidecar.write_text(text.replace(old, new, 1))


def labels_of(photo):
    return keywords_of(Path(photo), [Path(f"{photo}.xmp")])


def test_a_new_sidecar_starts_from_the_photos_own_xmp(tmp_path, photo, sidecar):
    Image.new("RGB", (8, 8)).save(photo, xmp=SIDECAR.encode())
    (tmp_path / "1.NEF").write_bytes(
        b"II*\0" + SIDECAR.replace('g="4"', 'g="2"').encode() + b"\xff"
    )
    write_keywords([(photo, answer("cat"))])
    assert keywords(sidecar) == keywords(tmp_path / "1.xmp") == ["Holiday", "fox", "cat"]
    assert 'xmp:Rating="4"' in sidecar.read_text()
    assert 'xmp:Rating="2"' in (tmp_path / "1.xmp").read_text()


def test_line_breaks_in_other_fields_survive(photo, sidecar):
    noted = (
        'xmp:Label="a&#xA;b&#xD;&#xA;c&#9;d"><xmp:Nickname>e&#xD;\nf</xmp:Nickname></r:Description>'
    )
    sidecar.write_text(SIDECAR.replace('xmp:Rating="4"/>', noted))
    write_keywords([(photo, answer("cat"))])
    description = ElementTree.parse(sidecar).find(".//{*}Description")
    assert "cat" in keywords(sidecar)
    assert ("a\nb\r\nc\td" in description.attrib.values(), description[0].text) == (True, "e\r\nf")


@pytest.mark.parametrize("label", ["Heron", "Egret", "Gull, Herring", "a|b"])
def test_a_persons_label_is_replaced_by_a_correction_alone(photo, sidecar, label):
    write_keywords([(photo, answer("Heron", unsure=True))])
    write_keywords([], [(photo, label)])
    write_keywords([(photo, answer("Stork"))])
    assert (keywords(sidecar), labels_of(photo)) == ([label], {(label,)})
    write_keywords([], [(photo, "Crane")])
    assert (keywords(sidecar), labels_of(photo)) == (["Crane"], {("Crane",)})


def test_a_deleted_keyword_never_comes_back(photo, sidecar):
    write_keywords([(photo, answer("Heron", unsure=True))])
    edit(sidecar, "<rdf:li>Heron</rdf:li>", "")
    for guess, expected in (("Heron", []), ("Stork", ["Stork"]), ("Heron", [])):
        write_keywords([(photo, answer(guess))])
        assert keywords(sidecar) == expected
    write_keywords([], [(photo, "Heron")])
    edit(sidecar, "<rdf:li>Heron</rdf:li>", "")
    write_keywords([], [(photo, "Heron")])
    assert (keywords(sidecar), labels_of(photo)) == ([], set())


def test_a_guess_that_a_person_has_put_in_a_branch_is_theirs(photo, sidecar):
    sidecar.write_text(SIDECAR.replace("<r:li>fox</r:li>", ""))
    write_keywords([(photo, answer("Heron"))])
    assert labels_of(photo) == {("Trips", "Holiday")}
    edit(sidecar, "<r:li>Heron</r:li></r:Seq>", "<r:li>Birds/Heron</r:li></r:Seq>")
    assert ("Birds", "Heron") in labels_of(photo)
    write_keywords([(photo, answer("Stork"))])
    assert keywords(sidecar) == ["Holiday", "Heron", "Stork"]
    assert labels_of(photo) == {("Trips", "Holiday"), ("Birds", "Heron")}


def test_the_halves_that_darktable_makes_are_still_our_keyword(photo, sidecar):
    def split():
        edit(sidecar, "Gull, Herring", "Gull</rdf:li><rdf:li>Herring")

    write_keywords([(photo, answer("Gull, Herring"))])
    split()
    assert labels_of(photo) == set()
    write_keywords([(photo, answer("Gull, Herring"))])
    assert labels_of(photo) == set()
    write_keywords([(photo, answer("Stork"))])
    assert keywords(sidecar) == ["Stork"]
    write_keywords([], [(photo, "Gull, Herring")])
    split()
    assert labels_of(photo) == {("Gull, Herring",)}
