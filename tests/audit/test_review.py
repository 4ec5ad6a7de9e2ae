"""The review in a real headless browser, from new pictures to a retrained model."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys

import bcn_keras
from bcn_keras.audit import review
from bcn_keras.audit.review import Card
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.framing import PictureSpec
from tests.browsing import fits, select, texts, until
from tests.helpers import COLOURS, draw, draw_classes, read_csv

MARKUP = '</script><img src=x onerror="document.title=1">'


def visit(browser, page):
    browser.get(page.as_uri())
    drawn(browser)


def drawn(browser):
    until(browser, lambda: texts(browser, "#count") != [""])


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def shown(browser):
    return texts(browser, "#path")[0]


def saved(browser, folder):
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)}
    )
    press(browser, "s")
    until(browser, (folder / "corrections.csv").exists)
    return folder / "corrections.csv"


def test_the_loop(browser, train, tmp_path):
    data = draw_classes(tmp_path / "data", {"blue": 20, "green": 20, "red": 6})
    (data / "green").rename(data / "<b>green")
    wrong = draw(data / "blue/wrong.jpg", COLOURS["green"], 77)
    new = draw_classes(tmp_path / "new", {"red": 1, "blue": 1}, seed=3)
    shutil.copy(draw(new / "=gold.jpg", (230, 200, 0)), new / "copy of =gold.jpg")
    Image.new("RGB", (40, 40)).save(new / "black.png")
    (new / "broken.jpg").touch()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    run = bcn_keras.open_run(train(tmp_path / "run", data=str(data)))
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
    assert browser.get_log("browser") == []

    file = saved(browser, tmp_path)
    assert "'=gold" in file.read_text()
    again = bcn_keras.open_run(train(tmp_path / "again", data=str(data), corrections=str(file)))
    counts = dict(zip(again.class_names, again.record.class_counts, strict=True))
    assert counts == {"<b>green": 21, "=gold, 'or' \"so\"": 1, "blue": 21, "red": 7}
    assert [each["path"] for each in run.record.doubted_labels] == [str(wrong)]
    assert before == {file: file.read_bytes() for file in before}


def page_of(title, classes, cards):
    run = SimpleNamespace(
        folder=SimpleNamespace(name=title), class_names=classes, pictures=PictureSpec()
    )
    return review._page(run, cards, Dataset.from_records([]))


def test_two_thousand_pictures_are_drawn_one_at_a_time_with_names_as_text(
    browser, photos, tmp_path
):
    file, choices = str(photos / "test/red/0.jpg"), [(MARKUP, "1%"), ("__proto__", "1%")]
    cards = [Card(Record(file, box=(0, 0, 9, 2 + i)), MARKUP, choices) for i in range(2000)]
    page = tmp_path / "review.html"
    page.write_text(page_of(MARKUP, [MARKUP, "__proto__"], cards))
    visit(browser, page)
    browser.execute_script(
        "for (let i = 0; i < 1999; i++) dispatchEvent(new KeyboardEvent('keydown', {key: '1'}))"
    )
    assert texts(browser, "#choices b") == [MARKUP, "__proto__"]
    assert (browser.title, len(select(browser, "*")) < 100) == (f"Review: {MARKUP}", True)
    rows = read_csv(saved(browser, tmp_path))
    assert (len(rows), rows[-1]["label"], rows[-1]["box"]) == (1999, MARKUP, "0 0 9 2000")


def test_the_stored_work_is_not_read_before_the_first_frame(browser, tmp_path):
    spy = """<script>
    let frames = 0, reads = [];
    requestAnimationFrame(() => frames++);
    Storage.prototype.getItem = () => (reads.push(frames), null);
    </script>"""
    page = tmp_path / "review.html"
    page.write_text(page_of("", [], []).replace("<body>", f"<body>{spy}"))
    visit(browser, page)
    assert browser.execute_script("return reads") == [1]


def test_it_keeps_to_its_limit_and_replaces_only_its_own_page(finished_run, photos, tmp_path):
    run, new = bcn_keras.open_run(finished_run), draw_classes(tmp_path, {"red": 2, "blue": 2}, 5)
    for limit in (2, 1):
        page = run.review(new, tmp_path / "page.html", limit=limit).read_text()
        assert len(json.loads(re.search('json">(.*)</script>', page)[1])["pictures"]) == limit
    with pytest.raises(bcn_keras.UserError, match="holds something else"):
        run.review(new, finished_run / "run.json")
    with pytest.raises(bcn_keras.UserError, match="no new picture"):
        run.review(photos / "train", tmp_path / "page.html")
