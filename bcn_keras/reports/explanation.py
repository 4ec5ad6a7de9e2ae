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

# Each key is a value of `--method`, and the name of a method of `Saliency`.
METHOD_TITLES = {
    "gradcam": "Grad-CAM",
    "gradient": "Gradient on the pixels",
    "activation": "Mean activation",
    "superpixel": "Superpixels that the answer needs",
}


def explain(run: StoredRun, options: ExplainOptions) -> list[Path]:
    """Draws each readable picture beside its saliency maps, and returns the files written."""
    pictures = list_images(options.pictures)
    run.warn_of_whole_photos(pictures)
    output = Path(options.output).expanduser()
    names = run.record.class_names
    if options.label is not None and class_name(options.label) not in names:
        raise UserError(f"--label={options.label} is not among the classes: {some(names, 10)}.")
    methods = list(METHOD_TITLES) if options.method == "all" else [options.method]
    numbered = list(enumerate(pictures, 1))
    files = {
        (number, method): output / _file_name(number, picture.path, method)
        for number, picture in numbered
        for method in methods
    }
    require_replaceable(files.values())
    saliency = Saliency(run.model)
    output.mkdir(parents=True, exist_ok=True)

    written, notes = [], []
    for number, picture in progress("Explaining", len(pictures), iterable=numbered):
        try:
            decoded = open_picture(picture, run.pictures)
        except UnreadableError as error:
            log.warning("Skipping %s (%s).", picture.path, error)
            continue
        notes.append((picture.path, decoded.note))
        pixels = framed(decoded.picture, run.pictures).astype(np.float32)
        scores = scipy.special.softmax(saliency.logits(pixels[None])[0] / run.record.temperature)
        label = names.index(class_name(options.label)) if options.label else scores.argmax()
        shown = drawing.shown_pixels(picture, run.pictures) if picture.people else pixels
        for method in methods:
            heat = getattr(saliency, method)(pixels, label)
            figure = _draw_figure(shown, heat, method, f"{names[label]}: {scores[label]:.0%}")
            file = files[number, method]
            with replacing(file):
                drawing.save(figure, file)
            written.append(file)

    warn_of_notes(notes)
    if not written:
        raise UserError(f"No picture of --images={options.pictures.images} can be read.")
    log.info("Wrote %d PNG file(s) to %s.", len(written), output)
    return written


def heat_map(folder: Path, pixels: np.ndarray) -> bytes:
    """Returns a JPEG of the Grad-CAM of a run's answer, given its folder and its model's input."""
    pixels = pixels.astype(np.float32)
    heat = _cached_saliency(folder).gradcam(pixels)
    file = io.BytesIO()
    drawing.overlay_heat(pixels, heat).save(file, "JPEG", quality=90)
    return file.getvalue()


@functools.cache
def _cached_saliency(folder: Path) -> Saliency:
    return Saliency(StoredRun.open(folder).model)


def _file_name(number: int, path: str, method: str) -> str:
    """Names the file of one picture's map.

    The number keeps namesakes apart, and nothing in a name can lead to another folder.
    """
    stem = re.sub(r"\W+", "_", Path(path).stem)[:50]
    return f"{number:04d}-{stem}-{method}.png"


def _draw_figure(pixels: np.ndarray, heat: np.ndarray, method: str, caption: str) -> Figure:
    """Draws the picture under its `caption` on the left, and its map on the right."""
    figure = Figure(figsize=(7, 3.9), layout="constrained")
    if method == "superpixel":
        map_image = drawing.dim_outside(pixels, heat)
    else:
        map_image = drawing.overlay_heat(pixels, heat)
    panels = ((caption, drawing.to_image(pixels)), (METHOD_TITLES[method], map_image))
    for axes, (title, image) in zip(figure.subplots(1, 2), panels, strict=True):
        axes.imshow(image)
        axes.set_title(drawing.escape_maths(title), wrap=True)
        axes.set_axis_off()
    return figure
