"""`model.json`: all that an export's client needs to know."""

from bcn_keras.runs.run import Run

FILE = "model.json"


def describe(run: Run) -> dict[str, object]:
    return {
        "class_names": run.record.class_names,
        "temperature": run.record.temperature,
        "unsure_below": run.record.unsure_below,
        "image_size": run.pictures.image_size,
        "framing": run.pictures.framing,
        "crop_fraction": run.pictures.crop_fraction,
    }
