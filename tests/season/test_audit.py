"""An audit, from its draw to the precision and the counts that it gives."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.season.audit import _is_atypical
from tests.helpers import COLOURS, dated, draw, read_csv

# What each site has. The model takes scarlet, which it does not know, for red.
SITES = {"north": {"red": 30, "scarlet": 40}, "south": {"red": 10, "blue": 70}}


@pytest.fixture(scope="module")
def season(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("season"), np.random.default_rng(0)
    for site, counts in SITES.items():
        for name, count in counts.items():
            for seed in rng.integers(10**6, 10**7, count):
                file = folder / f"{site}/{seed}-{name}.jpg"
                draw(file, COLOURS.get(name, COLOURS["red"]), seed)
    return folder


@pytest.fixture
def run(finished_run, tmp_path):
    """A copy, since a run remembers what its reviews have drawn."""
    return bcn_keras.open_run(shutil.copytree(finished_run, tmp_path / "run"))


def filled(file, limit=None):
    paths = [row["path"] for row in read_csv(file)]
    labels = [Path(path).stem.partition("-")[2] for path in paths[:limit]] + [""] * len(paths)
    file.write_text("\n".join(["path,label", *map(",".join, zip(paths, labels, strict=False))]))
    return file


def test_a_larger_audit_begins_with_the_smaller_and_no_later_review_picks_from_it(
    run, train, season, tmp_path
):
    small, large = (read_csv(run.review(season, tmp_path / f"{n}.csv", audit=n)) for n in (9, 60))
    assert (small, list(small[0]), {x["label"] for x in large}) == (
        large[:9],
        ["path", "label", "digest"],
        {""},
    )
    picks = filled(run.review(season, tmp_path / "picks.csv", limit=5))
    second = bcn_keras.open_run(
        train(tmp_path / "2", data="", add_to=run.folder, corrections=picks)
    )
    later = read_csv(second.review(season, tmp_path / "later.csv"))
    assert len(later) > 20
    assert not {x["path"] for x in large} & {x["path"] for x in later + read_csv(picks)}
    assert second.count(season, tmp_path / "counts.csv", audited=filled(tmp_path / "60.csv"))


def test_a_lists_labels_stay_off_the_next_cards_namesakes(run, train, tmp_path):
    card = tmp_path / "card"
    photos = [draw(card / f"IMG_{i}.JPG", COLOURS[x], 700) for i, x in enumerate(["green", "red"])]
    picks = run.review(card, tmp_path / "picks.csv")
    picks.write_text(picks.read_text().replace(".JPG,,", ".JPG,red,"))
    draw(photos[0], COLOURS["blue"], 800)
    run.write_predictions(card, tmp_path / "out.csv", corrections=picks)
    rows = [(row["label"], row["labelled_by"]) for row in read_csv(tmp_path / "out.csv")]
    assert rows == [("blue", "model"), ("red", "person")]


def test_a_discarded_frame_leaves_its_burst_in_the_count(run, train, tmp_path):
    bursts = [
        [draw(tmp_path / f"card/{i}/{j}.jpg", COLOURS["red"], 900 + 3 * i + j) for j in range(3)]
        for i in range(4)
    ]
    (discards := tmp_path / "discards.csv").write_text(f"path,label\n{bursts[0][0]},discard")
    run = bcn_keras.open_run(
        train(tmp_path / "2", data="", add_to=run.folder, corrections=discards)
    )
    audit = run.review(tmp_path / "card", tmp_path / "audit.csv", audit=11)
    rows = read_csv(audit)
    gone = {str(bursts[1][0]), *map(str, bursts[2])}
    lines = (f"{row['path']},{'discard' if row['path'] in gone else 'red'}" for row in rows)
    audit.write_text("\n".join(["path,label", *lines]))
    red = run.count(tmp_path / "card", tmp_path / "counts.csv", audited=audit, per_group=True)[-1]
    assert (red["label"], red["count"]) == ("red", 3)


def test_picks_and_what_was_trained_on_are_refused(run, train, season, tmp_path):
    picks = filled(run.review(season, tmp_path / "picks.csv"), limit=8)
    with pytest.raises(UserError, match="no random sample: the ordinary review"):
        run.count(season, tmp_path / "counts.csv", audited=picks)
    audit = filled(run.review(season, tmp_path / "audit.csv", audit=20))
    second = train(tmp_path / "2", data="", add_to=run.folder, corrections=audit)
    with pytest.raises(UserError, match="has trained on 20 of its 20"):
        bcn_keras.open_run(second).write_predictions(season, tmp_path / "out.csv", audited=audit)
    with pytest.raises(UserError, match="labels none of the pictures"):
        run.count(draw(tmp_path / "other.jpg"), tmp_path / "counts.csv", audited=audit)


def rewritten(file, label_of):
    """As a list with no digests. `label_of` takes a row's number and its true label."""
    rows = enumerate(read_csv(filled(file)))
    lines = (f"{row['path']},{label_of(number, row['label'])}" for number, row in rows)
    file.write_text("\n".join(["path,label", *lines]))
    return file


def test_the_last_cards_audit_is_refused_though_its_names_recur(run, season, tmp_path):
    card = shutil.copytree(season / "north", tmp_path / "card")
    audit = filled(run.review(card, tmp_path / "audit.csv", audit=30))
    for seed, photo in enumerate(card.iterdir()):
        draw(photo, COLOURS["blue"], seed)
    with pytest.raises(UserError, match="audit of other photos, which had the same names"):
        run.count(card, tmp_path / "counts.csv", audited=audit)


def test_a_hard_picture_is_not_skipped_but_may_be_untold(run, season, tmp_path, caplog):
    caplog.set_level("INFO", "bcn_keras")

    def blue(word):
        file = run.review(season, tmp_path / f"{len(word)}.csv", audit=60)
        rewritten(file, lambda number, label: label if number % 6 or word == "none" else word)
        return run.count(season, tmp_path / "counts.csv", audited=file)[0]

    with pytest.raises(UserError, match=r"lacks 10 of the first 60 .* skip the hard ones"):
        blue("")
    told, untold = blue("none"), blue("?")
    assert untold["low"] < told["low"] <= 70 <= told["high"] < untold["high"]
    assert blue("Cannot tell") == untold
    run.write_predictions(season, tmp_path / "out.csv", audited=tmp_path / "1.csv")
    assert "The 10 that you could not tell count as wrong" in caplog.text


def test_an_audit_is_spent_once_the_run_trains_on_its_mistakes(run, train, season, tmp_path):
    audit = filled(run.review(season, tmp_path / "audit.csv", audit=40))
    rows = [f"{row['path']},{row['label']}" for row in read_csv(audit)]
    wrong = [row for row in rows if row.endswith("scarlet")][:2]
    (mistakes := tmp_path / "mistakes.csv").write_text("\n".join(["path,label", *wrong]))
    run = bcn_keras.fit(workdir=tmp_path / "2", add_to=run.folder, corrections=mistakes)
    (left := tmp_path / "left.csv").write_text("\n".join(["path,label", *{*rows} - {*wrong}]))
    for file in (audit, left):
        with pytest.raises(UserError, match="is no audit of this run"):
            run.count(season, tmp_path / "counts.csv", audited=file)
    again = filled(run.review(season, tmp_path / "again.csv", audit=40))
    assert not {x["path"] for x in read_csv(again)} & {x["path"] for x in read_csv(audit)}
    assert run.count(season, tmp_path / "counts.csv", audited=again)


def test_an_audit_of_a_season_that_has_grown_is_topped_up(run, season, tmp_path):
    audit = filled(run.review(season / "north", tmp_path / "audit.csv", audit=40))
    with pytest.raises(UserError, match=r"joined the season .* `review --audit=40 --audited="):
        run.count(season, tmp_path / "counts.csv", audited=audit)
    more = run.review(season, tmp_path / "more.csv", audit=40, audited=audit)
    assert all(bool(row["label"]) == ("north" in row["path"]) for row in read_csv(more))
    blue = run.count(season, tmp_path / "counts.csv", audited=filled(more))[0]
    assert blue["low"] <= 70 <= blue["high"]


def test_a_sample_of_ones_own_must_be_spread_over_the_season(run, season, tmp_path):
    def counted(photos):
        (file := tmp_path / "mine.csv").write_text("\n".join(["path", *map(str, photos)]))
        return run.count(season, tmp_path / "counts.csv", audited=filled(file))

    photos = sorted(season.rglob("*.jpg"))
    assert counted(np.random.default_rng(0).permutation(photos)[:50])
    with pytest.raises(UserError, match="lie in a few parts"):
        counted(photos[:50])


def test_a_copy_counts_once_and_the_plot_never(run, season, tmp_path, caplog):
    card = shutil.copytree(season / "south", tmp_path / "season/first").parent
    once = run.count(card, card / "counts.csv")
    assert "differ from the training pictures" in caplog.text
    shutil.copytree(card / "first", card / "again")
    assert run.count(card, card / "other.csv") == once
    assert "80 pictures are copies of others" in caplog.text


def test_corrections_go_before_the_models_tally(run, season, tmp_path):
    scarlet = sorted(season.glob("north/*scarlet.jpg"))
    rows = [f"{scarlet[0]},discard", *(f"{photo},scarlet" for photo in scarlet[1:4])]
    (mine := tmp_path / "mine.csv").write_text("\n".join(["path,label", *rows]))
    counts = run.count(season / "north", tmp_path / "counts.csv", corrections=mine)
    assert [(x["label"], x["predicted"], x["count"]) for x in counts[2:]] == [
        ("red", 70, 66),
        ("scarlet", 0, 3),
    ]


def test_every_site_and_day_of_a_list_gets_its_own_rows(run, tmp_path):
    rows = ["path,site,date,time", "gone.jpg,2,03/05/2024,10:00"]
    for seed, (site, day) in enumerate([("1", "02"), ("01", "03")]):
        draw(tmp_path / f"{seed}.jpg", COLOURS["red"], seed)
        rows.append(f"{seed}.jpg,{site},{day}/05/2024,9:30 PM")
    (listing := tmp_path / "list.csv").write_text("\n".join(rows))

    def reds(**flags):
        counts = run.count(listing, tmp_path / "counts.csv", **flags)
        return [(*list(x.values())[:-5], x["count"]) for x in counts if x["label"] == "red"]

    assert reds(by="site") == [("01", 1), ("1", 1), ("2", 0)]
    with pytest.raises(UserError, match="--date_order=dmy"):
        reds(by="day")
    assert reds(by="day,hour", date_order="dmy") == [
        ("2024-05-02", "21", 1),
        ("2024-05-03", "10", 0),
        ("2024-05-03", "21", 1),
    ]


def test_the_doubtful_pictures_are_refused_whoever_picked_them(run, season, tmp_path):
    doubtful = sorted(run.predict(season), key=lambda answer: answer.score)[:30]
    (other := tmp_path / "other.csv").write_text(f"path,label\n{doubtful[0].path},red")
    (file := tmp_path / "mine.csv").write_text("\n".join(["path", *(x.path for x in doubtful)]))
    for command in (run.count, run.write_predictions):
        with pytest.raises(UserError, match="scores for it are unlike"):
            command(season, tmp_path / "out.csv", audited=filled(file), corrections=other)
    assert not (tmp_path / "out.csv").exists()
    rng, values = np.random.default_rng(0), np.arange(500) // 7
    assert not any(_is_atypical(values, rng.permutation(500) < 40) for _ in range(500))


def test_the_audit_decides_what_is_sure(run, season, tmp_path, caplog):
    caplog.set_level("INFO", "bcn_keras")

    def sure_ones(images, **flags):
        run.write_predictions(images, tmp_path / "out.csv", **flags)
        return [x for x in read_csv(tmp_path / "out.csv") if x["unsure"] == "false"]

    assert len(sure_ones(season / "north", target_precision=0.6)) > 40
    assert "their mix of classes is another, with 100% red where training had 11%" in caplog.text
    assert "No precision is promised" in caplog.text
    audit = filled(run.review(season, tmp_path / "audit.csv", audit=100))
    assert sure_ones(season / "north", audited=audit, target_precision=0.6) == []
    caplog.clear()
    sure = {row["path"] for row in sure_ones(season / "south", audited=audit, target_precision=0.9)}
    count = len(sure & {row["path"] for row in read_csv(audit)})
    low = scipy.stats.beta.ppf(0.05, count + 0.5, 0.5)
    assert re.search(rf"The {count} that score .* 100.0% \(90% interval {low:.1%} to", caplog.text)
    assert "promised" not in caplog.text


def test_a_season_like_the_training_pictures_gets_no_warning(run, photos, tmp_path, caplog):
    run.write_predictions(photos / "test", tmp_path / "out.csv")
    assert "differ" not in caplog.text
    for seed in range(40):
        draw(tmp_path / f"grey/{seed}.jpg", seed=seed)
    run.write_predictions(tmp_path / "grey", tmp_path / "out.csv")
    assert re.search("mean score is .*100% are novel", caplog.text)


def test_without_an_audit_it_is_the_plain_tally(run, season, tmp_path, caplog):
    caplog.set_level("INFO", "bcn_keras")
    rows = run.count(season, tmp_path / "counts.csv", by="folder")
    tally = Counter((Path(x.path).parent.name, x.label) for x in run.predict(season))
    assert +Counter({(x["folder"], x["label"]): x["count"] for x in rows}) == tally
    written = read_csv(tmp_path / "counts.csv")
    assert list(written[0]) == ["folder", "label", "predicted", "count", "low", "high"]
    assert {(x["low"], x["high"], x["count"] == x["predicted"]) for x in written} == {
        ("", "", True)
    }
    assert (tmp_path / "counts.png").read_bytes().startswith(b"\x89PNG")
    assert "review --audit" in caplog.text


def test_an_audit_corrects_the_tally_and_finds_a_class_that_the_model_lacks(run, season, tmp_path):
    audit = filled(run.review(season, tmp_path / "audit.csv", audit=70))
    rows = run.count(season, tmp_path / "counts.csv", audited=audit, by="folder1")
    for row in rows:
        assert row["count"] == pytest.approx(SITES[row["folder1"]].get(row["label"], 0), abs=6)
        assert row["high"] - row["low"] < 25
    assert sum(row["count"] for row in rows) == 150
    everything = filled(run.review(season, tmp_path / "all.csv", audit=999))
    rows = run.count(season, tmp_path / "counts.csv", audited=everything)
    assert [(x["low"], x["count"], x["high"]) for x in rows] == [(n, n, n) for n in (70, 0, 40, 40)]


def test_it_counts_by_columns_and_periods_and_counts_bursts(run, tmp_path):
    lines = ["My season", "", "Site;File"]
    for seed, (site, time) in enumerate(
        [("=a", "01:31 09"), ("=A", "01:31 09"), ("b", "02:01 23")]
    ):
        dated(draw(tmp_path / f"{seed}.jpg", COLOURS["red"], seed), f"2026:{time}:00:0{seed}")
        lines.append(f"{site};{seed}.jpg")
    (listing := tmp_path / "list.csv").write_text("\n".join(lines))

    def counted(**flags):
        run.count(listing, tmp_path / "counts.csv", **flags)
        rows = (list(x.values()) for x in read_csv(tmp_path / "counts.csv") if x["label"] == "red")
        return [(*row[:-5], int(row[-3])) for row in rows]

    assert counted(by="site,month") == [("'=a", "2026-01", 2), ("b", "2026-02", 1)]
    assert counted(by="week,hour", burst_seconds=2) == [("2026-W05", x, 1) for x in ("09", "23")]
    with pytest.raises(UserError, match=r"--by=place is not known. Give a column .*\(Site\)"):
        counted(by="place")
