"""Trains with an installed copy of the package, for `make test-install`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import helpers

if (real_data := Path(os.getenv("BCN_KERAS_TEST_DATA", "missing"))).is_dir():
    helpers.copy_birds(real_data, Path("photos"))
else:
    helpers.draw_classes(Path("photos"), helpers.TRAIN_COUNTS)
script = Path(sys.executable).with_name("bcn-keras")
flags = ["--data=photos", "--workdir=run", "--recipe=quick", "--image_size=168"]
subprocess.run([script, "train", *flags], check=True)
subprocess.run([script, "export", "--workdir=run"], check=True)
assert json.loads(Path("run/metrics.json").read_text())["balanced_accuracy"] >= 0.85
