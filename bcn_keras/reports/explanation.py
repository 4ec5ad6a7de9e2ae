"""The `explain` command's job: a PNG for each picture and method."""

import functools
import io
import re
from pathlib import Path

import numpy as np
import scipy.special
from matplotlib.figure import Figure

from bcn_keras.common.console import log, progress, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import replacing, require_replaceable
from bcn_keras.dataset.pictures import open_picture, warn_of_notes
from bcn_keras.dataset.table import class_name
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import framed
from bcn_keras.readers.unlabelled import list_images
from bcn_keras.reports import drawing
from bcn_keras.reports.options import ExplainOptions
from bcn_keras.reports.saliency import Saliency
from bcn_keras.runs.stored_run import StoredRun

TITLES = {
    "gradcam": "Grad-CAM",
    "gradient": "Gradient on the pixels",
    "activation": "Mean activation",
    "superpixel": "Superpixels that the answer needs",
}


def explain(run: StoredRun, options: ExplainOptions) -> list[Path]:
    pictures = list_images(options.pictures)
    output = Path(options.output).expanduser()
    names = run.record.class_names
    if options.label is not None and class_name(options.label) not in names:
        raise UserError(f"--label={options.label} is not among the classes: {some(names, 10)}.")
    methods = list(TITLES) if options.method == "all" else [options.method]
    files = {
        (number, method): output / _file_name(number, each.path, method)
        for number, each in enumerate(pictures, 1)
        for method in methods
    }
    require_replaceable(files.values())
    saliency, written, notes = Saliency(run.model), list[Path](), []
    output.mkdir(parents=True, exist_ok=True)

    for number, each in progress("Explaining", len(pictures), iterable=enumerate(pictures, 1)):
        try:
            decoded = open_picture(each, run.pictures)
        except UnreadableError as error:
            log.warning("Skipping %s (%s).", each.path, error)
            continue
        notes.append((each.path, decoded.note))
        pixels = framed(decoded.picture, run.pictures).astype(np.float32)
        scores = scipy.special.softmax(saliency.logits(pixels[None])[0] / run.record.temperature)
        label = names.index(class_name(options.label)) if options.label else scores.argmax()
        for method in methods:
            heat = getattr(saliency, method)(pixels, label)
            figure = _figure(pixels, heat, method, f"{names[label]}: {scores[label]:.0%}")
            written.append(files[number, method])
            with replacing(written[-1]):
                drawing.save(figure, written[-1])
    warn_of_notes(notes)
    if not written:
        raise UserError(f"No picture of --images={options.pictures.images} can be read.")
    log.info("Wrote %d PNG file(s) to %s.", len(written), output)
    return written


def heat_map(folder: Path, pixels: np.ndarray) -> bytes:
    """Grad-CAM of a run's answer for its model's input, as a JPEG."""
    pixels, file = pixels.astype(np.float32), io.BytesIO()
    drawing.heated(pixels, _saliency(folder).gradcam(pixels)).save(file, "JPEG", quality=90)
    return file.getvalue()


@functools.cache
def _saliency(folder: Path) -> Saliency:
    return Saliency(StoredRun.open(folder).model)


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
