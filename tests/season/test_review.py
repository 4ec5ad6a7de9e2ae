"""The review in a real headless browser, from new pictures to a retrained model."""

import json
import re
import shlex
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys

import bcn_keras
from bcn_keras.cli import flags
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.digests import digest_of
from bcn_keras.images.framing import PictureSpec
from bcn_keras.season.review_page import Card, render
from bcn_keras.training.recipe.options import TrainOptions
from tests.browsing import fits, in_view, resize, select, texts, until
from tests.helpers import COLOURS, draw, draw_classes, read_csv

MARKUP = '</script><img src=x onerror="document.title=1">'


def visit(browser, page):
    browser.get(page.as_uri())
    drawn(browser)


def drawn(browser):
    until(browser, lambda: texts(browser, "#count") != [""])


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def enter_after_a_while(browser):
    """The page ignores an Enter that follows another at once."""
    ActionChains(browser).pause(0.7).send_keys(Keys.ENTER).perform()


def shown(browser):
    return texts(browser, "#path")[0]


def saved(browser, folder):
    press(browser, "s")
    file = browser.downloads / texts(browser, "#next pre")[0].rpartition("=")[2]
    until(browser, lambda: file.exists() and file.stat().st_size)
    folder.mkdir(exist_ok=True)
    return Path(shutil.move(file, folder))


def test_the_loop(browser, train, tmp_path, monkeypatch):
    data = draw_classes(tmp_path / "data", {"blue": 20, "green": 20, "red": 6})
    (data / "green").rename(data / "<b>green")
    wrong = draw(data / "blue/wrong.jpg", COLOURS["green"], 77)
    new = draw_classes(tmp_path / "new", {"red": 1, "blue": 1}, seed=3)
    shutil.copy(draw(new / "=gold.jpg", (230, 200, 0)), new / "copy of =gold.jpg")
    Image.new("RGB", (40, 40)).save(new / "black.png")
    (new / "broken.jpg").touch()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    run = bcn_keras.open_run(train(tmp_path / "my run", data=str(data)))
    visit(browser, run.review(f"{new},{data}", tmp_path / "out"))

    assert texts(browser, "#count") == ["0 of 5 decided"]
    assert texts(browser, "#reason")[0].startswith("1. Novel")
    assert sorted(texts(browser, "#choices b")) == ["<b>green", "blue", "red"]
    assert len(select(browser, "#choices img")) == 9
    first = shown(browser)
    press(browser, "1", "u")
    assert (shown(browser), texts(browser, "#count")) == (first, ["0 of 5 decided"])
    keys = {
        "=gold.jpg": ["n", "=gold, 'or' \"so\"", Keys.ENTER],
        "black.png": ["d"],
        "red/0.jpg": [Keys.ENTER],
        "blue/0.jpg": ["c", "BLU", Keys.ENTER],
        "wrong.jpg": ["2"],
    }
    for decided in range(1, 6):
        press(browser, *keys.pop(next(name for name in keys if shown(browser).endswith(name))))
        browser.refresh()
        drawn(browser)
        assert texts(browser, "#count") == [f"{decided} of 5 decided"]
    assert select(browser, "#end")[0].is_displayed()
    press(browser, Keys.LEFT)
    assert all(fits(browser, width) for width in (360, 1280))
    assert browser.errors == []

    file = saved(browser, tmp_path)
    assert "'=gold" in file.read_text()
    with pytest.raises(bcn_keras.UserError, match="the ordinary review has picked"):
        run.count(new, tmp_path / "counts.csv", audited=file)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bcn_keras.reports.report.render", lambda *_: "")
    command = shlex.split(texts(browser, "#next pre")[0])
    assert command[:3] == ["python", "-m", "bcn_keras.train"]
    again = bcn_keras.fit(**flags.parse(TrainOptions, command[3:]))
    assert again.folder == tmp_path / "my run-2"
    counts = dict(zip(again.class_names, again.record.class_counts, strict=True))
    assert counts == {"<b>green": 21, "=gold, 'or' \"so\"": 1, "blue": 21, "red": 7}
    assert [each["path"] for each in run.record.doubted_labels] == [str(wrong)]
    assert before == {file: file.read_bytes() for file in before}


def page_of(title, classes, cards):
    run = SimpleNamespace(name=title, class_names=classes, pictures=PictureSpec())
    return render(run, cards, Dataset.from_records([]), "train --workdir=a-2 --corrections=", False)


def test_two_thousand_pictures_are_drawn_one_at_a_time_with_names_as_text(
    browser, photos, tmp_path
):
    file, choices = str(photos / "test/red/0.jpg"), [(MARKUP, "1%"), ("__proto__", "1%")]
    cards = [Card(Record(file, box=(0, 0, 9, 2 + i)), MARKUP, choices) for i in range(2000)]
    page = tmp_path / "review.html"
    page.write_text(page_of(MARKUP, [MARKUP, "__proto__"], cards))
    visit(browser, page)
    browser.set_script_timeout(600)  # A busy machine needs more than the usual 30 seconds.
    browser.execute_script(
        "for (let i = 0; i < 1999; i++) dispatchEvent(new KeyboardEvent('keydown', {key: '1'}))"
    )
    assert texts(browser, "#choices b") == [MARKUP, "__proto__"]
    assert (browser.title, len(select(browser, "*")) < 150) == (f"Review: {MARKUP}", True)
    rows = read_csv(saved(browser, tmp_path))
    assert (len(rows), rows[-1]["label"], rows[-1]["box"]) == (1999, MARKUP, "0 0 9 2000")


CLASSES = ["Granny-Smith", *(f"kind {number}" for number in range(14))]


@pytest.fixture(params=[(1280, 650), (360, 640)], ids=["laptop", "phone"])
def opened(browser, tmp_path, request):
    """Opens a page of new pictures, one in each of the piles that it is given."""

    def open_page(piles):
        choices = [(name, "20%") for name in CLASSES[1:6]]
        # Other pictures in each test, or the browser would find its work on them.
        first, size = zlib.crc32(request.node.name.encode()), (600, request.param[1])
        files = [draw(tmp_path / f"{i}.jpg", seed=first + i, size=size) for i in range(len(piles))]
        records = (Record(str(file), digest=digest_of(file.read_bytes())) for file in files)
        cards = [Card(x, "Why", choices, pile) for x, pile in zip(records, piles, strict=True)]
        (page := tmp_path / "review.html").write_text(page_of("run", CLASSES, cards))
        resize(browser, *request.param)
        visit(browser, page)
        assert fits(browser, *request.param)

    return open_page


def click(browser, text):
    buttons = (x for x in select(browser, "dialog[open] button") or select(browser, "button"))
    next(x for x in buttons if x.text.endswith(text)).click()


def labels_in(file):
    return {Path(row["\ufeffpath"]).stem: row["label"] for row in read_csv(file)}


def test_the_photo_and_its_choices_fit_together_and_it_can_be_enlarged(browser, opened):
    opened([None] * 2)
    assert in_view(browser, "#photo, #choices button, #one nav button")
    assert select(browser, "#photo")[0].size["height"] > 180
    select(browser, "#photo")[0].click()
    until(browser, lambda: select(browser, "#zoom img")[0].get_property("naturalWidth") == 600)
    click(browser, "Close")
    click(browser, "Another class")
    assert texts(browser, "#matches button") == CLASSES
    assert in_view(browser, "#asking [data-closes]")
    click(browser, "Cancel")
    assert (select(browser, "dialog[open]"), texts(browser, "#count")) == ([], ["0 of 2 decided"])


def test_a_double_click_decides_once_and_each_save_has_a_name_of_its_own(browser, opened, tmp_path):
    opened([None] * 3)
    ActionChains(browser).double_click(select(browser, "#choices button")[1]).perform()
    assert texts(browser, "#last, #unsaved") == ["Last: kind 1 (0.jpg)", "1 not saved"]
    first = saved(browser, tmp_path)
    assert texts(browser, "#unsaved") == ["All saved"]
    press(browser, Keys.RIGHT, "1")
    click(browser, "Go to the 1 skipped picture")
    press(browser, "3")
    assert labels_in(saved(browser, tmp_path)) == {"0": "kind 1", "1": "kind 2", "2": "kind 0"}
    assert labels_in(first) == {"0": "kind 1"}


def test_new_classes_keep_their_keys_and_can_be_renamed_and_removed(browser, opened, tmp_path):
    opened([None] * 7)
    press(browser, "n", "pera", Keys.ENTER, "n", "plum", Keys.ENTER, "7", "7", "6")
    press(browser, "n", "granny smith", Keys.ENTER, "m")
    click(browser, "Rename")
    press(browser, "pear", Keys.ENTER)
    names = ["pear", "plum", "plum", "plum", "pear", "Granny-Smith"]
    assert list(labels_in(saved(browser, tmp_path)).values()) == names
    press(browser, "m")
    click(browser, "Remove")
    assert (texts(browser, "#count"), texts(browser, "#choices kbd")[5:]) == (
        ["4 of 7 decided"],
        ["7"],
    )
    press(browser, "u")
    assert texts(browser, "#choices b")[5:] == ["pear", "plum"]


def test_the_grid_accepts_all_but_the_unticked_at_once(browser, opened, tmp_path):
    opened(["kind 3"] * 4 + [0] * 2)
    click(browser, "Grid")
    assert in_view(browser, "#tiles img, #grid nav button")
    click(browser, "Name these 2")
    press(browser, "fig", Keys.ENTER)
    select(browser, "#tiles img")[1].click()
    click(browser, "Accept 3 as kind 3")
    assert select(browser, "#tiles img") == []
    expected = {"0": "kind 3", "2": "kind 3", "3": "kind 3", "4": "fig", "5": "fig"}
    assert labels_in(saved(browser, tmp_path)) == expected
    press(browser, "g")
    assert shown(browser).endswith("1.jpg")
    press(browser, "u")
    assert texts(browser, "#count") == ["2 of 6 decided"]
    assert browser.errors == []


def test_the_unticked_are_one_key_away_and_are_not_offered_their_class(browser, opened, tmp_path):
    opened(["kind 0"] * 3)
    press(browser, "g")
    for tile in select(browser, "#tiles img")[1:]:
        tile.click()
    press(browser, Keys.ENTER)
    assert texts(browser, "#tiles p")[0].startswith("The grid is finished. Decide the other 2")
    click(browser, "Decide the 2 unticked")
    assert texts(browser, "#reason") == ["2. You unticked it: it is no kind 0"]
    assert texts(browser, "#choices b") == CLASSES[2:6]
    enter_after_a_while(browser)
    press(browser, "3")
    assert labels_in(saved(browser, tmp_path)) == {"0": "kind 0", "1": "kind 1", "2": "kind 3"}


def test_capitals_can_be_mended_and_enter_works_after_a_dialog(browser, opened, tmp_path):
    opened([None] * 3)
    press(browser, "n", "pear", Keys.ENTER, "m")
    click(browser, "Rename")
    press(browser, "Pear", Keys.ENTER)
    browser.execute_script("document.querySelector('#manage').focus()")
    press(browser, Keys.SPACE)
    until(browser, lambda: select(browser, "dialog[open]"))
    press(browser, Keys.ESCAPE)
    until(browser, lambda: not select(browser, "dialog[open]"))
    enter_after_a_while(browser)
    assert labels_in(saved(browser, tmp_path)) == {"0": "Pear", "1": "kind 0"}


def test_each_saved_file_gets_a_run_folder_of_its_own(browser, opened, tmp_path):
    opened([None] * 2)
    commands = []
    for _ in range(2):
        press(browser, "1")
        saved(browser, tmp_path)
        commands += texts(browser, "#next pre")
    assert [command.split()[1] for command in commands] == ["--workdir=a-2", "--workdir=a-3"]


@pytest.mark.parametrize("size", [(360, 640), (640, 360)], ids=["upright", "sideways"])
def test_on_a_phone_nothing_squeezes_the_photo(browser, opened, tmp_path, size):
    opened([None] * 3)
    resize(browser, *size)
    press(browser, "n", "fig", Keys.ENTER)
    saved(browser, tmp_path)
    assert min(select(browser, "#photo")[0].size.values()) > 180


def ticks(browser):
    return [tick.is_selected() for tick in select(browser, "#tiles input")]


def test_an_unticked_picture_stays_unticked(browser, opened, tmp_path):
    opened(["kind 1"] * 3 + ["kind 2"])
    press(browser, "g")
    select(browser, "#tiles img")[1].click()
    press(browser, Keys.RIGHT, Keys.LEFT)
    assert ticks(browser) == [True, False, True]
    browser.refresh()
    drawn(browser)
    saved(browser, tmp_path)
    assert ticks(browser) == [True, False, True]
    press(browser, Keys.ENTER)
    assert labels_in(saved(browser, tmp_path)) == {"0": "kind 1", "2": "kind 1"}


def test_enter_keeps_a_label_and_takes_no_class_that_nobody_has_seen(browser, opened, tmp_path):
    opened([None] * 3)
    press(browser, "3", Keys.LEFT, Keys.ENTER)
    assert shown(browser).endswith("1.jpg")
    press(browser, "c", Keys.ENTER)
    assert (len(select(browser, "dialog[open]")), texts(browser, "#count")) == (
        1,
        ["1 of 3 decided"],
    )
    click(browser, "Cancel")

    resize(browser, 640, 360)
    scroll = "arguments[0].scrollTop = 999; return arguments[0].scrollTop"
    assert browser.execute_script(scroll, select(browser, "#choices")[0])
    press(browser, "5")
    assert in_view(browser, "#choices button:first-child")
    assert labels_in(saved(browser, tmp_path)) == {"0": "kind 2", "1": "kind 4"}


def strike_enter(browser, *milliseconds):
    """At those times, however busy the machine is."""
    script = """
    for (const value of arguments[0]) {
      const event = new KeyboardEvent("keydown", { key: "Enter" });
      dispatchEvent(Object.defineProperty(event, "timeStamp", { value }));
    }"""
    browser.execute_script(script, milliseconds)


def test_a_quick_second_enter_accepts_nothing(browser, opened):
    opened(["kind 1", "kind 1", "kind 2", "kind 3", "kind 4", "kind 5"])
    strike_enter(browser, 0, 150)
    assert texts(browser, "#count") == ["1 of 6 decided"]
    strike_enter(browser, 400)
    press(browser, "g", Keys.RIGHT)
    strike_enter(browser, 2000, 2400)
    assert texts(browser, "#count") == ["3 of 6 decided"]
    strike_enter(browser, 3000)
    assert texts(browser, "#count") == ["4 of 6 decided"]


def test_a_larger_audit_has_the_smaller_ones_labels(browser, finished_run, tmp_path):
    run = bcn_keras.open_run(shutil.copytree(finished_run, tmp_path / "run"))
    new = draw_classes(tmp_path / "a", {"red": 6}, seed=62)
    visit(browser, run.review(new, tmp_path / "audit.html", audit=3))
    press(browser, "2", "d", "n", "fig", Keys.ENTER)
    small = labels_in(saved(browser, tmp_path / "small"))
    visit(browser, run.review(new, tmp_path / "larger.html", audit=5))
    assert (texts(browser, "#count"), texts(browser, "#reason")[0][0]) == (["3 of 5 decided"], "4")
    assert labels_in(saved(browser, tmp_path / "large")) == small


def test_an_audit_has_no_skipping_and_starts_from_given_labels(browser, finished_run, tmp_path):
    run = bcn_keras.open_run(shutil.copytree(finished_run, tmp_path / "run"))
    new = draw_classes(tmp_path / "a", {"red": 6}, seed=63)
    first = run.review(new, tmp_path / "first.csv", audit=1)
    first.write_text(first.read_text().replace(".jpg,,", ".jpg,green,"))
    visit(browser, run.review(new, tmp_path / "audit.html", audit=3, audited=first))
    click(browser, "Cannot tell")
    press(browser, "1")
    file = saved(browser, tmp_path)
    assert list(labels_in(file).values()) == ["green", "?", "red"]
    assert "?" not in [row["label"] for row in run.count(new, tmp_path / "n.csv", audited=file)]


def test_the_grid_accepts_no_picture_that_is_out_of_sight(browser, opened):
    opened([0] * 25)
    assert in_view(browser, "#tiles img")
    resize(browser, 640, 360)
    until(browser, lambda: in_view(browser, "#tiles img"))
    assert texts(browser, "#accept") == [f"Name these {len(select(browser, '#tiles img'))}"]


def test_the_page_of_an_audit_saves_one_that_count_takes(browser, finished_run, tmp_path):
    run, new = bcn_keras.open_run(finished_run), draw_classes(tmp_path / "a", {"red": 6}, seed=61)
    visit(browser, run.review(new, tmp_path / "audit.html", audit=3))
    assert not select(browser, "#view")[0].is_displayed()
    assert "%" not in texts(browser, "#one")[0]
    assert "Skip none" in texts(browser, "#rules")[0]
    press(browser, "1", "1", "d")
    file, command = saved(browser, tmp_path), shlex.split(texts(browser, "#next pre")[0])
    assert command[2:5] == ["bcn_keras.count", f"--workdir={finished_run}", f"--images={new}"]
    red = run.count(new, tmp_path / "counts.csv", audited=file)[-1]
    assert red["predicted"] == 6
    assert 2 <= red["low"] <= red["high"] <= 5


def test_the_stored_work_is_not_read_before_the_first_frame(browser, tmp_path):
    spy = """<script>
    let frames = 0, reads = [];
    requestAnimationFrame(() => frames++);
    Storage.prototype.getItem = () => (reads.push(frames), null);
    </script>"""
    page = tmp_path / "review.html"
    page.write_text(page_of("", [], []).replace("<body>", f"<body>{spy}"))
    visit(browser, page)
    assert browser.execute_script("return window.eval('reads')") == [1]


def test_it_keeps_to_its_limit_and_replaces_only_its_own_page(finished_run, photos, tmp_path):
    run, new = bcn_keras.open_run(finished_run), draw_classes(tmp_path, {"red": 2, "blue": 2}, 5)
    for limit in (2, 1):
        page = run.review(new, tmp_path / "page.html", limit=limit).read_text()
        assert len(json.loads(re.search('json">(.*)</script>', page)[1])["pictures"]) == limit
    with pytest.raises(bcn_keras.UserError, match="holds something else"):
        run.review(new, finished_run / "run.json")
    with pytest.raises(bcn_keras.UserError, match="no new picture"):
        run.review(photos / "train", tmp_path / "page.html")
