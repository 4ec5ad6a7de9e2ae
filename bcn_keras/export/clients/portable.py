"""Labels photos with the ONNX or LiteRT model in this folder.

pip install numpy pillow onnxruntime   # For model.tflite: ai-edge-litert in place of onnxruntime
python client.py photo.jpg ...
"""

import io
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

FOLDER = Path(__file__).parent
SRGB_RED = b"XYZ \0\0\0\0\0\0o"


def read_description() -> dict[str, Any]:
    """Returns the model's classes, and how it wants its pictures."""
    return json.loads((FOLDER / "model.json").read_bytes())


def prepare(path: str, about: dict[str, Any]) -> np.ndarray:
    """Reads a photo exactly as training did, as a batch of one. `about` is the description."""
    photo = Image.open(path)
    if about["value_range"] or photo.mode.startswith(("I", "F")):
        raise ValueError("First scale a picture of more than 8 bits to the model's value_range.")
    return _framed(_upright_in_srgb(photo), about)[None]


def _upright_in_srgb(photo: Image.Image) -> Image.Image:
    """Applies the photo's EXIF orientation and colour profile, and fills what is transparent."""
    ground = "black" if photo.format == "GIF" else "white"
    stored_profile = photo.info.get("icc_profile")
    photo = ImageOps.exif_transpose(photo)
    alpha = photo.convert("RGBA").getchannel("A")
    if stored_profile and SRGB_RED not in stored_profile:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(stored_profile))
        photo = photo.convert(profile.profile.xcolor_space.strip().replace("GRAY", "L"))
        srgb = ImageCms.createProfile("sRGB")
        photo = ImageCms.profileToProfile(photo, profile, srgb, outputMode="RGB") or photo
    return Image.composite(photo.convert("RGB"), Image.new("RGB", photo.size, ground), alpha)


def _framed(photo: Image.Image, about: dict[str, Any]) -> np.ndarray:
    """Crops, stretches or pads the photo to the model's square."""
    size, framing = about["image_size"], about["framing"]
    whole = np.full(2, min(photo.size)) if framing == "crop" else np.array(photo.size)
    kept = np.ceil(whole * about["crop_fraction"])
    corner = (photo.size - kept + 1) // 2
    shape = np.round(size * kept / (kept.max() if framing == "pad" else kept))
    width, height = shape.astype(int).clip(1)

    resampling = Image.Resampling[about["resampling"].upper()]
    photo = photo.crop((*corner, *corner + kept))
    photo = photo.resize((width, photo.height), resampling)
    inner = np.asarray(photo.resize((width, height), resampling))

    edge = np.concatenate([inner[0], inner[-1], inner[:, 0], inner[:, -1]])
    pixels = np.full((size, size, 3), np.sort(edge, axis=0)[len(edge) // 2])
    left, top = (size - width) // 2, (size - height) // 2
    pixels[top : top + height, left : left + width] = inner
    return pixels


def load_model(file: str = "") -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Returns the folder's model, as a function from prepared pixels to its outputs by name."""
    if file != "model.tflite" and (FOLDER / "model.onnx").exists():
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        session = onnxruntime.InferenceSession(FOLDER / "model.onnx")
        names = [output.name for output in session.get_outputs()]
        return lambda pixels: dict(zip(names, session.run(names, {"pixels": pixels}), strict=True))

    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(FOLDER / "model.tflite")).get_signature_runner()
    return lambda pixels: runner(pixels=pixels)


def main(paths: list[str]) -> None:
    """Prints each photo's label and score, and whether to check it by eye."""
    about, model = read_description(), load_model()
    for path in paths:
        try:
            outputs = {name: rows[0] for name, rows in model(prepare(path, about)).items()}
        except (OSError, ValueError) as error:
            print(path, f"cannot be read: {error}", sep="\t")
            continue
        # A model with a limit on misses names its label, which need not have the highest score.
        label = outputs.get("label", outputs["scores"].argmax())
        doubts = [name for name in ("unsure", "novel") if outputs.get(name)]
        print(
            path, about["class_names"][label], f"{outputs['scores'][label]:.3f}", *doubts, sep="\t"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
