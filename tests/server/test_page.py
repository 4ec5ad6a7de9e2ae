"""The page of `serve`, in a real browser."""

import shutil

from PIL import Image
from selenium.webdriver import ActionChains

from tests.browsing import fits, in_view, resize, select, texts, until
from tests.helpers import draw
from tests.server.serving import NAMES, serving

PASTE = """
const files = new DataTransfer();
files.items.add(new File(["text"], "<b>given.jpg"));
dispatchEvent(Object.defineProperty(new Event("paste"), "clipboardData", {value: files}));
"""
# The first `stalls` requests for an answer get none, until they are given up.
STALL = """
window.stalls = arguments[0];
const real = window.realFetch ??= fetch;
window.fetch = (route, options) => route !== "predict" || window.stalls-- <= 0
    ? real(route, options)
    : new Promise((_, fail) => options.signal.addEventListener("abort", fail));
"""
TIME_OUT = """
const real = window.realTimeout ??= AbortSignal.timeout.bind(AbortSignal);
AbortSignal.timeout = () => real(arguments[0]);
"""
BROKEN = "return [...document.images].filter(x => !(x.complete && x.naturalWidth)).length"


def drop(browser, *paths):
    if browser.name == "firefox":  # No driver can drop files on it.
        select(browser, "#files")[0].send_keys("\n".join(map(str, paths)))
        return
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
        for check in (check_answers, check_folders, check_stalls, check_new_answers_are_in_sight):
            browser.get(root)
            assert fits(browser, 1280)
            check(browser, files, tmp_path)
    select(browser, "#files")[0].send_keys(str(files[0]))
    until(browser, lambda: "The server cannot be reached" in texts(browser, ".reason")[0])
    assert shown(browser, "article .again") == ["Try again"]
    assert browser.errors == []


def check_answers(browser, files, folder):
    assert texts(browser, "#classes li") == NAMES
    assert "sure among those" in texts(browser, "#classes summary")[0]
    Image.open(files[2]).save(tiff := folder / "red.tif")
    yellow = draw(folder / "yellow.jpg", (240, 230, 20))
    select(browser, "#files")[0].send_keys("\n".join(map(str, (files[0], tiff, yellow))))
    counts(browser, "3 of 3 done: 2 sure, 1 novel")
    until(browser, lambda: len(select(browser, ".heat img")) == 3)
    until(browser, lambda: browser.execute_script(BROKEN) == 0)
    assert len(select(browser, ".photo img")) == 3
    assert shown(browser, ".sure ol li:first-child span") == [NAMES[0], NAMES[2]]
    assert texts(browser, ".novel .verdict") == ["Novel: it may be none of its classes"]
    assert len(shown(browser, ".novel ol b")) == 3

    browser.execute_script(PASTE)
    counts(browser, "4 of 4 done: 2 sure, 1 novel, 1 unreadable")
    select(browser, "#doubtful")[0].click()
    assert shown(browser, ".name") == ["<b>given.jpg", "yellow.jpg"]
    select(browser, "#doubtful")[0].click()
    select(browser, "#classes summary")[0].click()
    assert select(browser, "#camera")[0].get_attribute("capture") == "environment"
    assert fits(browser, 360)


def check_folders(browser, files, folder):
    if browser.name == "firefox":  # Its driver cannot hand it a folder.
        return
    for name in ("a.JPG", "day 2/b.jpg", "day 2/._b.jpg", ".thumbnails/c.jpg", "notes.txt"):
        (target := folder / "card" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(files[0], target)
    in_folder = ["card/a.JPG", "card/day 2/b.jpg"]
    select(browser, "#folder")[0].send_keys(str(folder / "card"))
    counts(browser, "2 of 2 done: 2 sure")
    assert sorted(texts(browser, ".name")) == in_folder
    assert texts(browser, "#notice") == ["Skipped 1 of another kind: card/notes.txt."]
    drop(browser, folder / "card", files[1])
    counts(browser, "5 of 5 done: 5 sure")
    assert texts(browser, ".name")[:3] == [*in_folder, "0.jpg"]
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
    ActionChains(browser).double_click(select(browser, "#stop")[0]).perform()
    until(browser, lambda: shown(browser, "#bar button") == ["Try 4 again"])
    select(browser, "#doubtful")[0].click()
    assert shown(browser, "article") == []
    select(browser, "#doubtful")[0].click()

    browser.execute_script(TIME_OUT, 50)
    select(browser, "#again")[0].click()
    until(browser, lambda: texts(browser, ".reason").count("The server took too long.") == 4)
    browser.execute_script(TIME_OUT, 60_000)
    browser.execute_script(STALL, 0)
    select(browser, "#again")[0].click()
    counts(browser, "6 of 6 done: 6 sure")


def check_new_answers_are_in_sight(browser, files, _):
    resize(browser, 360, 400)
    drop(browser, *files)
    counts(browser, "3 of 3 done: 3 sure")
    browser.execute_script("scrollTo(0, 9999)")
    browser.execute_script(PASTE)
    until(browser, lambda: in_view(browser, "article:first-child .verdict"))
