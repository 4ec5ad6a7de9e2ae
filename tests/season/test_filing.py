"""`--sort_into` and `--xmp`."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import bcn_keras
from bcn_keras.errors import UserError
from bcn_keras.inference.decision import Prediction
from bcn_keras.season.sidecars import write_keywords
from bcn_keras.season.sorting import folder_names, sort_into
from tests.helpers import COLOURS, draw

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
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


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
    assert (tmp_path / "out/unsure/grey.jpg").is_symlink() != copy
    sidecars = {x.name: keywords(x) for x in tmp_path.glob("in/**/*.xmp")}
    assert sidecars == {"1.jpg.xmp": ["red"], "grey.jpg.xmp": ["unsure"]}
    with pytest.raises(UserError, match="lies in --images"):
        run.write_predictions(tmp_path / "in", tmp_path / "o.csv", sort_into=tmp_path / "in/sorted")


def test_a_folder_that_holds_another_sort_is_left_as_it_is(tmp_path):
    photo, out = str(draw(tmp_path / "1.jpg")), tmp_path / "out"
    sort_into(out, [(photo, answer("fox", unsure=True))], copies=True)
    with pytest.raises(UserError, match=r"holds unsure/fox/1\.jpg"):
        sort_into(out, [(photo, answer("cat"))], copies=True)
    (out / "unsure/fox/1.jpg").write_bytes(b"edited")
    with pytest.raises(UserError, match="not of this sort"):
        sort_into(out, [(photo, answer("fox", unsure=True))], copies=True)
    assert files_in(out) == {"unsure/fox/1.jpg": b"edited"}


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
