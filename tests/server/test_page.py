"""The page of `serve`, in a real browser."""

import shutil

from PIL import Image

from tests.browsing import fits, select, texts, until
from tests.helpers import draw
from tests.server.serving import NAMES, serving

PASTE = """
const files = new DataTransfer();
files.items.add(new File(["text"], "<b>given.jpg"));
dispatchEvent(new ClipboardEvent("paste", {clipboardData: files}));
"""
# The first `stalls` requests for an answer get none, until they are given up.
STALL = """
window.stalls = arguments[0];
const real = window.realFetch ??= fetch;
window.fetch = (route, options) => route !== "predict" || stalls-- <= 0 ? real(route, options)
    : new Promise((_, fail) => options.signal.addEventListener("abort", fail));
"""
BROKEN = "return [...document.images].filter(x => !(x.complete && x.naturalWidth)).length"


def drop(browser, *paths):
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.execute_cdp_cmd(
            "Input.dispatchDragEvent", {"type": kind, "x": 99, "y": 99, "data": data}
        )


def counts(browser, text):
    until(browser, lambda: texts(browser, "#count") == [text])


def shown(browser, selector):
    return [each.text for each in select(browser, selector) if each.is_displayed()]


def test_the_page(finished_run, photos, tmp_path, browser):
    """One test, since a server takes seconds to start."""
    files = sorted(photos.glob("test/*/0.jpg"))
    with serving(finished_run, tmp_path / "photos") as (root, _):
        for check in (check_answers, check_folders, check_stalls):
            browser.get(root)
            assert fits(browser, 1280)
            check(browser, files, tmp_path)
    select(browser, "#files")[0].send_keys(str(files[0]))
    until(browser, lambda: "The server cannot be reached" in texts(browser, ".reason")[0])
    assert shown(browser, "article .again") == ["Try again"]
    browser.get("about:blank")
    assert {each["source"] for each in browser.get_log("browser")} == {"network"}  # No script's.


def check_answers(browser, files, folder):
    assert texts(browser, "#classes li") == NAMES
    assert "sure among those" in texts(browser, "#classes summary")[0]
    Image.open(files[2]).save(tiff := folder / "red.tif")
    yellow = draw(folder / "yellow.jpg", (240, 230, 20))
    select(browser, "#files")[0].send_keys("\n".join(map(str, (files[0], tiff, yellow))))
    counts(browser, "3 of 3 done: 2 sure, 1 novel")
    until(browser, lambda: len(select(browser, ".heat img")) == 2)
    until(browser, lambda: browser.execute_script(BROKEN) == 0)
    assert len(select(browser, ".photo img")) == 3
    assert shown(browser, "ol li:first-child span") == [NAMES[0], NAMES[2]]  # None for the novel.
    assert "%" not in texts(browser, ".novel")[0]

    browser.execute_script(PASTE)
    counts(browser, "4 of 4 done: 2 sure, 1 novel, 1 unreadable")
    select(browser, "#doubtful")[0].click()
    assert shown(browser, ".name") == ["<b>given.jpg", "yellow.jpg"]
    select(browser, "#doubtful")[0].click()
    select(browser, "#classes summary")[0].click()
    assert select(browser, "#camera")[0].get_attribute("capture") == "environment"
    assert fits(browser, 360)


def check_folders(browser, files, folder):
    for name in ("a.JPG", "day 2/b.jpg", "day 2/._b.jpg", ".thumbnails/c.jpg", "notes.txt"):
        (target := folder / "card" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(files[0], target)
    drop(browser, folder / "card", files[1])
    counts(browser, "3 of 3 done: 3 sure")
    assert texts(browser, ".name") == ["a.JPG", "b.jpg", "0.jpg"]
    select(browser, "#folder")[0].send_keys(str(folder / "card"))
    counts(browser, "5 of 5 done: 5 sure")
    (folder / "empty").mkdir()
    drop(browser, folder / "empty")
    until(browser, lambda: texts(browser, "#notice") == ["There are no photos in that."])


def check_stalls(browser, files, _):
    browser.execute_script(STALL, 1)
    drop(browser, *files)
    counts(browser, "2 of 3 done: 2 sure")
    browser.execute_script(STALL, 99)
    drop(browser, *files)
    counts(browser, "2 of 6 done: 2 sure")
    select(browser, "#stop")[0].click()
    until(browser, lambda: shown(browser, "#bar button") == ["Try 4 again"])

    browser.execute_script("patience = 50")
    select(browser, "#again")[0].click()
    until(browser, lambda: texts(browser, ".reason").count("The server took too long.") == 4)
    browser.execute_script("patience = 60_000; stalls = 0")
    select(browser, "#again")[0].click()
    counts(browser, "6 of 6 done: 6 sure")
