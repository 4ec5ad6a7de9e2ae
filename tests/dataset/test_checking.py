import struct
import zlib

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.dataset import identity, inspection
from bcn_keras.dataset.table import Dataset, Record
from tests.helpers import draw


def checked(path):
    return identity.inspect_pictures(Dataset.from_records([Record(str(path), "x")])).record(0)


def test_bad_pictures_are_named_and_skipped(tmp_path, caplog):
    good = draw(tmp_path / "good.jpg").read_bytes()
    header = b"IHDR" + struct.pack(">II5B", 20_000, 20_000, 8, 2, 0, 0, 0)
    png = draw(tmp_path / "good.png").read_bytes()
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    bad = {"empty.jpg": b"", "cut.jpg": good[:-400], "text.png": b"hello", "huge.png": huge}
    for name, contents in {**bad, "really_a_png.jpg": png}.items():
        (tmp_path / name).write_bytes(contents)
    names = [*bad, "gone.jpg", "good.jpg", "really_a_png.jpg"]
    index = Dataset.from_records(Record(str(tmp_path / name), "x") for name in names)

    assert [p.split("/")[-1] for p in identity.check_pictures(index).usable().paths] == names[-2:]
    assert all(name in caplog.text for name in ["5 of 7", "exceeds limit", *names[:-2]])
    with pytest.raises(UserError, match="5 of 7"):
        identity.check_pictures(index, strict=True)


def test_a_file_is_checked_again_only_when_it_or_the_cache_changes(
    tmp_path, empty_cache, monkeypatch
):
    first = checked(path := draw(tmp_path / "a.jpg"))
    with monkeypatch.context() as patch:
        patch.setattr(inspection, "_inspect", lambda *_, **__: pytest.fail("It was opened again."))
        assert [checked(path)] == identity.identified([Record(str(path), "x")]) == [first]
    [file] = empty_cache.glob("pictures/*/*.sqlite")
    file.write_bytes(bytes(200) + file.read_bytes()[200:])
    assert checked(path) == first
    assert checked(draw(path, seed=1)).digest != first.digest


def test_a_file_that_was_only_identified_is_still_decoded(tmp_path):
    (path := tmp_path / "a.jpg").write_text("no picture")
    assert identity.identified([Record(str(path))])[0].digest
    assert checked(path).problem == "not a picture"
