"""The report in a real headless browser."""

import re
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from selenium.webdriver.support.select import Select

import bcn_keras
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.framing import PictureSpec
from bcn_keras.inference.decision import Answers
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import Average
from bcn_keras.reports import advice, plots
from bcn_keras.reports.mistakes import MistakeGallery, confusion_matrix
from bcn_keras.reports.report import render
from bcn_keras.reports.scores import Scored
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.stored_run import StoredRun
from tests.browsing import fits, resize, select, texts, until
from tests.helpers import COLOURS, draw, read_json

NAMES = ["</script><script>document.title=1</script>", "=1+1", "$x$ Ému " + "w" * 80]


def scored_as(pictures, classes, scores, counts, **fields):
    flags = {"group_thresholds": "10,100"} | fields.pop("flags", {})
    record = RunRecord({}, flags, "", list(pictures.class_names), list(counts), **fields)
    no = np.zeros(len(pictures), bool)
    answers = Answers(np.array(classes)[:, None], scores[:, None], scores < 0.5, no, no, no)
    return Scored("test", pictures, answers, record, record.decision(None, None))


def column(browser, number):
    return texts(browser, f"#classes td:nth-child({number})")


def test_the_page_works_and_users_text_stays_text(browser, train, tmp_path):
    lines, colours = ["path,label,split"], list(COLOURS.values())
    for label, name in enumerate(NAMES):
        for number in range(12 - label):  # Each class ends in a test picture of another's colour.
            colour = colours[(label + (number == 11 - label)) % 3]
            file = draw(tmp_path / f"<img src=x>{label}-{number}.jpg", colour, number)
            lines.append(f"{file.name},{name},{'train' if number < 7 - label else 'test'}")
    (tmp_path / "data.csv").write_text("\n".join(lines))
    flags = {"data": str(tmp_path / "data.csv"), "head_epochs": 30, "val_fraction": 0.2}
    run = train(tmp_path / "run", report=True, **flags)
    browser.get((run / "report.html").as_uri())

    accuracy = f"{read_json(run / 'metrics.json')['balanced_accuracy']:.1%}"
    assert accuracy in browser.title
    assert accuracy in select(browser, "h1")[0].text
    assert len(select(browser, "script")) == 3
    assert len(select(browser, "#pairs img")) == len(select(browser, "#mistakes img")) >= 4
    assert "<img src=x>" in select(browser, "#mistakes")[0].text
    assert len(select(browser, "img[alt^='Learning curve']")) == 2
    assert len(select(browser, "img[alt='Precision against coverage']")) == 1
    assert all(name in texts(browser, "#advice li")[1] for name in NAMES)
    assert sorted(texts(browser, "#matrix .truth")) == sorted(NAMES)
    cells = select(browser, "#matrix button")
    assert sum(int(cell.text) for cell in cells) == 15
    next(cell for cell in cells if "taken for" in cell.get_attribute("title")).click()
    assert "<img src=x>" in texts(browser, "#behind figure:has(img)")[0]
    select(browser, "#behind img")[0].click()
    until(browser, lambda: select(browser, "#enlarged img.photo"))  # It is no thumbnail.
    assert select(browser, "#enlarged img")[0].size["width"] > 250
    select(browser, "#enlarged button")[0].click()
    matrix, behind = (select(browser, each)[0].rect for each in ("#matrix", "#behind"))
    assert behind["y"] >= matrix["y"] + matrix["height"] - 1
    select(browser, "#behind button")[0].click()
    assert not select(browser, "#behind")[0].is_displayed()
    select(browser, "#overview")[0].click()
    assert all(name.is_displayed() for name in select(browser, "#matrix .truth"))
    for image in select(browser, "img:not(.photo)"):
        assert image.get_attribute("src").startswith("data:")
        assert image.get_property("naturalWidth") > 0
    assert browser.errors == []

    for expected in (NAMES[::-1], NAMES):
        select(browser, "#classes th button")[1].click()
        assert column(browser, 1) == expected
    select(browser, "#search")[0].send_keys("EMU-w")
    assert column(browser, 1) == NAMES[2:]
    assert fits(browser, 360)


def test_the_flag_of_a_point_on_the_curve_gives_that_point(browser, overlapping_run):
    run = bcn_keras.open_run(overlapping_run)
    resize(browser, 1280, 800)
    browser.get((overlapping_run / "report.html").as_uri())
    Select(select(browser, "#recall select")[0]).select_by_visible_text("sound")
    flags = set()
    for choose in (lambda: None, select(browser, "#recall svg")[0].click):
        choose()
        [flag] = texts(browser, "#recall pre")
        flags.add(flag)
        [limit] = run.with_min_recall(flag.removeprefix("--min_recall=")).decision.recall_limits
        alarms = re.search(r"alarm on ([\d.]+)%", texts(browser, "#chosen")[0])[1]
        assert (limit.name, limit.proven >= limit.wanted) == ("sound", True)
        assert float(alarms) == pytest.approx(100 * limit.false_alarms, abs=0.06)
    assert (len(flags), browser.errors) == (2, [])


def test_at_inaturalists_size_it_stays_small(browser, finished_run, photos, tmp_path):
    rng, names = np.random.default_rng(0), [f"Genus species {i:04d}" for i in range(8142)]
    index = Dataset.from_records(Record(f"{photos}/test/red/0.jpg", name) for name in 3 * names)
    classes = np.where(rng.random(len(index)) < 0.6, index.labels, rng.permutation(index.labels))
    counts, tiny = rng.integers(2, 1000, 8142).tolist(), bcn_keras.open_run(finished_run)
    backbone = Classifier.from_model(tiny.model).backbone
    model = Classifier.build(backbone, Average(), 8142).as_model()
    fields = {"flags": tiny.record.flags, "class_norms": [1.0] * 8142}
    scored = scored_as(index, classes, rng.random(len(index)), counts, **fields)
    run = StoredRun(tmp_path, scored.record, scored.decision, model)
    (page := tmp_path / "report.html").write_text(render(run, scored))
    assert page.stat().st_size < 3_000_000
    browser.get(page.as_uri())
    assert len(texts(browser, "#matrix .truth")) == 300
    assert select(browser, "#matrix button")[0].size == {"width": 24, "height": 24}
    select(browser, "#overview")[0].click()
    assert not select(browser, "#matrix .truth")[0].is_displayed()
    assert len(column(browser, 1)) == 100
    select(browser, "#more")[0].click()
    assert len(column(browser, 1)) == 400
    select(browser, "#search")[0].send_keys("8141")
    assert column(browser, 1) == names[-1:]


def test_the_advice_comes_from_the_runs_own_figures():
    labels, answers = "aaaabbbbcccc", "aaaabbaacccb"
    index = Dataset.from_records(Record(f"{row:02d}", name) for row, name in enumerate(labels))
    scored = scored_as(index, list(map("abc".index, answers)), np.ones(12), [50, 20, 3])
    doubt = {"path": "in/7.jpg", "label": "a", "answer": "b"}
    lessons = {"labels_checked": 73, "doubted_labels": [doubt], "errors_after_doubling": 0.6}
    more, pairs, doubts, headline = advice.paragraphs(
        RunRecord({}, {}, "", [], [], **lessons), scored
    ).values()
    assert "in c (3 now), b (20 now)." in more
    assert "roughly 10 points" in more
    assert "3 of the 3 mistakes: a and b (2); b and c (1)" in pairs
    assert "found least is b: 2 of its 4 pictures are taken for a." in pairs
    assert doubts.startswith("1 of the 73 training labels that were checked looks wrong: 7.jpg")
    assert "on 12 test pictures" in headline


def test_the_advice_explains_folds_that_flatter():
    index = Dataset.from_records(Record(f"{row:03d}", "ab"[row % 2]) for row in range(200))
    answers = np.where(np.arange(200) < 150, index.labels, 1 - index.labels)
    scored = scored_as(index, answers, np.ones(200), [9, 9], search=[{"accuracy": 0.967}])
    headline = advice.paragraphs(scored.record, scored)["The headline"]
    assert "the search got 96.7%. Go by the headline: the training pictures are more" in headline


def test_the_surest_mistakes_are_shown_even_if_they_are_of_one_kind(finished_run, photos):
    run, files = bcn_keras.open_run(finished_run), sorted(photos.glob("test/blue/*"))[:8]
    index = Dataset.from_records(Record(str(file), "blue") for file in files)
    scores = np.linspace(0.99, 0.5, 8)
    scored = scored_as(index.relabelled(run.class_names), [1] * 7 + [2], scores, [1, 1, 1])
    assert [mistake.score for mistake in MistakeGallery(run, scored).surest_mistakes()] == [
        *scores[:6]
    ]


def test_the_advice_names_a_class_that_has_too_few_pictures_to_be_scored():
    index = Dataset.from_records(Record(name, name) for name in "ab").take(slice(1))
    scored = scored_as(index, [0], np.ones(1), [9, 1])
    assert "need more first: b." in advice.paragraphs(scored.record, scored)["More pictures"]


def test_the_dot_of_the_sure_answers_lies_on_the_curve():
    rng = np.random.default_rng(0)
    scores, right, novel = rng.random(50), rng.random(50) < 0.8, rng.random(50) < 0.3
    sure = (scores > 0.4) & ~novel
    metrics = {"sure_coverage": sure.mean(), "sure_precision": right[sure].mean()}
    curve, dot = plots.precision_by_coverage(scores, right, novel, metrics).axes[0].lines
    assert np.isclose(curve.get_xydata(), dot.get_xydata()).all(axis=1).any()


def test_the_matrix_puts_look_alikes_side_by_side():
    labels, answers = "aabbccddee", "adbecceaeb"
    index = Dataset.from_records(Record(f"{row:02d}", name) for row, name in enumerate(labels))
    scored = scored_as(index, list(map("abcde".index, answers)), np.ones(10), [1] * 5)
    shown = confusion_matrix(scored, PictureSpec())
    order = "".join(shown["names"])
    assert ({*order[:2]}, {*order[2:4]}) in permutations([{*"ad"}, {*"be"}])
    counted = {order[row] + order[column]: count for row, column, count, _ in shown["cells"]}
    assert counted == Counter(map(str.__add__, labels, answers))
