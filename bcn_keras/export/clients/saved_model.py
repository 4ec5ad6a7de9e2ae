"""Labels photos with the SavedModel in this folder, or with a server that has loaded it.

python client.py photo.jpg ...   # After: pip install tensorflow
python client.py --url=http://localhost:8501/v1/models/NAME photo.jpg ...
"""

import argparse
import base64
import json
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

Model = Callable[[bytes], dict[str, Any]]  # From a photo's file to its outputs by name.


def served_model(url: str) -> Model:
    """Returns the model that TF Serving, or `bcn_keras.serve`, has at a URL."""

    def answer(photo: bytes) -> dict[str, Any]:
        body = json.dumps({"instances": [{"b64": base64.b64encode(photo).decode()}]})
        with urllib.request.urlopen(f"{url}:predict", body.encode(), timeout=60) as response:
            return json.load(response)["predictions"][0]

    return answer


def local_model() -> Model:
    """Returns the model in this folder."""
    import tensorflow as tf

    loaded = tf.saved_model.load(str(Path(__file__).parent))

    def answer(photo: bytes) -> dict[str, Any]:
        # Twice, since some CPUs take a hundred times as long over a lone picture.
        outputs = loaded.signatures["serving_default"](image_bytes=tf.constant([photo] * 2))
        rows = {name: column.numpy().tolist()[0] for name, column in outputs.items()}
        return rows | {"labels": [rows["labels"][0].decode()], "note": rows["note"].decode()}

    return answer


def main() -> None:
    """Prints each photo's label and score, and whether to check it by eye."""
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--url", help="The model's address on a server.")
    parser.add_argument("photos", nargs="+", type=Path)
    arguments = parser.parse_args()
    model = served_model(arguments.url) if arguments.url else local_model()
    for path in arguments.photos:
        outputs = model(path.read_bytes())
        if not outputs["valid"]:
            print(path, f"cannot be read: {outputs['note']}", sep="\t")
            continue
        doubts = [name for name in ("unsure", "novel") if outputs.get(name)]
        print(path, outputs["labels"][0], f"{outputs['scores'][0]:.3f}", *doubts, sep="\t")


if __name__ == "__main__":
    main()
