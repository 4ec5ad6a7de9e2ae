import shlex
from pathlib import Path

import bcn_keras
from bcn_keras.reports.summary import summarize, summarize_job


def test_it_names_the_three_classes_with_the_lowest_recall(finished_run):
    figures = {"a": (1.0, 50), "b": (0.5, 2), "c": (0.5, 40), "d": (None, 0), "e": (0.9, 10)}
    figures["f"] = 197 / 265, 265
    per_class = {name: {"recall": r, "num_images": n} for name, (r, n) in figures.items()}
    metrics = bcn_keras.open_run(finished_run).metrics | {"per_class": per_class}
    line = (
        "Lowest recall: c 50% (20 of 40 missed), b 50% (1 of 2 missed), f 74% (68 of 265 missed)."
    )
    assert line in summarize(metrics).splitlines()


def test_a_job_ends_on_a_command_that_can_be_pasted(finished_run):
    metrics, folder = bcn_keras.open_run(finished_run).metrics, Path("my runs/it's")
    *_, advice, command = summarize_job(folder, metrics).splitlines()
    assert f"{folder}/report.html" in advice
    assert shlex.split(command)[2:4] == ["bcn_keras.predict", f"--workdir={folder}"]
    assert "bcn_keras.review" in summarize_job(folder, {"num_images": 0})
