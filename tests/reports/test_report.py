"""The report in a real headless browser."""

import numpy as np

from bcn_keras.data.index import Index, Record
from bcn_keras.metrics.ranking import Ranking
from bcn_keras.metrics.scores import Scored, Vocabulary
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.settings import ModelSettings
from bcn_keras.reports.page import render
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.run import Run
from tests.browsing import select, texts
from tests.helpers import COLOURS, draw, read_json

NAMES = ["</script><script>document.title=1</script>", "=1+1", "$x$ Ému " + "w" * 80]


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
    assert len(select(browser, "script")) == 1
    assert len(select(browser, "#pairs img")) == len(select(browser, "#mistakes img")) >= 4
    assert "<img src=x>" in select(browser, "#mistakes")[0].text
    assert len(select(browser, "img[alt^='Learning curve']")) == 2
    for image in select(browser, "img"):
        assert image.get_attribute("src").startswith("data:")
        assert image.get_property("naturalWidth") > 0
    assert browser.get_log("browser") == []

    for expected in (NAMES[::-1], NAMES):
        select(browser, "#classes th button")[1].click()
        assert column(browser, 1) == expected
    select(browser, "#search")[0].send_keys("EMU")
    assert column(browser, 1) == NAMES[2:]

    metrics = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360


def test_at_inaturalists_size_it_stays_small(browser, finished_run, photos, tmp_path):
    rng, names = np.random.default_rng(0), [f"Genus species {i:04d}" for i in range(8142)]
    index = Index.from_records(Record(f"{photos}/test/red/0.jpg", name) for name in 3 * names)
    classes = np.where(rng.random(len(index)) < 0.6, index.labels, rng.permutation(index.labels))
    ranking = Ranking(classes[:, None], rng.random((len(index), 1)))
    counts, tiny = rng.integers(2, 1000, 8142), Run.open(finished_run)
    backbone = Classifier.from_model(tiny.model).backbone
    model = Classifier.build(backbone, ModelSettings(), 8142).as_model()
    record = RunRecord({}, tiny.record.flags, "", names, counts.tolist(), class_norms=[1.0] * 8142)

    scored = Scored("test", index, ranking, Vocabulary(names, counts, [10, 100]), 0.5)
    (page := tmp_path / "report.html").write_text(render(Run(model, record), scored))
    assert page.stat().st_size < 2_000_000
    browser.get(page.as_uri())
    assert len(column(browser, 1)) == 100
    select(browser, "#more")[0].click()
    assert len(column(browser, 1)) == 400
    select(browser, "#search")[0].send_keys("8141")
    assert column(browser, 1) == names[-1:]
