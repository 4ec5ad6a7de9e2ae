"""The `explain` command's job: a PNG for each picture and method."""

import re
from pathlib import Path

import numpy as np
import scipy.special
from matplotlib.figure import Figure

from bcn_keras.console import log, progress, some
from bcn_keras.data.dataset import class_name
from bcn_keras.data.depth import warn_of_guesses
from bcn_keras.data.in_memory import decoded
from bcn_keras.data.pixels import UnreadableError, framed
from bcn_keras.data.sources.images import list_images
from bcn_keras.errors import UserError
from bcn_keras.outputs import replacing, require_replaceable
from bcn_keras.pipeline.settings import ExplainSettings
from bcn_keras.reports import drawing
from bcn_keras.reports.saliency import Saliency
from bcn_keras.runs.run import Run

TITLES = {
    "gradcam": "Grad-CAM",
    "gradient": "Gradient on the pixels",
    "activation": "Mean activation",
    "superpixel": "Superpixels that the answer needs",
}


def explain(run: Run, settings: ExplainSettings) -> list[Path]:
    pictures, output = list_images(settings.pictures), Path(settings.output).expanduser()
    names = run.record.class_names
    if settings.label is not None and class_name(settings.label) not in names:
        raise UserError(f"--label={settings.label} is not among the classes: {some(names, 10)}.")
    methods = list(TITLES) if settings.method == "all" else [settings.method]
    files = {
        (number, method): output / _file_name(number, each.path, method)
        for number, each in enumerate(pictures, 1)
        for method in methods
    }
    require_replaceable(files.values())
    saliency, written, guessed = Saliency(run.model), list[Path](), []
    output.mkdir(parents=True, exist_ok=True)

    for number, each in progress("Explaining", len(pictures), iterable=enumerate(pictures, 1)):
        try:
            shown, is_guess = decoded(each, run.pictures)
        except UnreadableError as error:
            log.warning("Skipping %s (%s).", each.path, error)
            continue
        guessed += [each.path] * is_guess
        pixels = framed(shown, run.pictures)
        scores = scipy.special.softmax(saliency.logits(pixels[None])[0] / run.record.temperature)
        label = names.index(class_name(settings.label)) if settings.label else scores.argmax()
        for method in methods:
            heat = getattr(saliency, method)(pixels, label)
            figure = _figure(pixels, heat, method, f"{names[label]}: {scores[label]:.0%}")
            written.append(files[number, method])
            with replacing(written[-1]):
                drawing.save(figure, written[-1])
    warn_of_guesses(guessed)
    if not written:
        raise UserError(f"No picture of --images={settings.pictures.images} can be read.")
    log.info("Wrote %d PNG file(s) to %s.", len(written), output)
    return written


def _file_name(number: int, path: str, method: str) -> str:
    """The number keeps namesakes apart, and nothing in a name can lead to another folder."""
    stem = re.sub(r"\W+", "_", Path(path).stem)[:50]
    return f"{number:04d}-{stem}-{method}.png"


def _figure(pixels: np.ndarray, heat: np.ndarray, method: str, answer: str) -> Figure:
    figure = Figure(figsize=(7, 3.9), layout="constrained")
    shown = drawing.masked(pixels, heat) if method == "superpixel" else drawing.heated(pixels, heat)
    panels = ((answer, drawing.picture(pixels)), (TITLES[method], shown))
    for axes, (title, picture) in zip(figure.subplots(1, 2), panels, strict=True):
        axes.imshow(picture)
        axes.set_title(drawing.literal(title), wrap=True)
        axes.set_axis_off()
    return figure
