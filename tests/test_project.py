"""The README's script, the package's layering, and the package as it installs."""

import ast
import re
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, python, read_json

# Each package may import only those after it.
LAYERING = [
    "cli",
    "audit",
    "training",
    "analysis",
    "serving",
    "runs",
    "models",
    "data",
    "layers",
    "losses",
    "ops",
]
TWO_CPUS = """
import tensorflow as tf
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    exec(open("script.py").read())
assert model.distribute_strategy.num_replicas_in_sync == 2
"""
CHECK = """
import numpy as np
assert np.isfinite(model.history.history["loss"]).all()
assert model.optimizer.iterations > 1
"""


@pytest.mark.parametrize(
    "how", ["exec(open('script.py').read())", TWO_CPUS], ids=["alone", "mirrored"]
)
def test_the_readmes_script(tmp_path, how):
    pytest.importorskip("keras_cv")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [script] = [block for block in blocks if "model.fit" in block]
    (tmp_path / "script.py").write_text(script)
    python("-c", how + CHECK, cwd=tmp_path)


@pytest.mark.parametrize("package", LAYERING)
def test_imports_point_down(package):
    above = [f"bcn_keras.{name}" for name in LAYERING[: LAYERING.index(package)]]
    if package in LAYERING[-3:]:
        above.append("tensorflow")
    for path in (ROOT / "bcn_keras" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not any(
                    (prefix + name.name).startswith(tuple(above)) for name in node.names
                ), path


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(tmp_path, photos, tiny_resnet, source):
    copy = tmp_path / "copy"
    shutil.copytree(
        ROOT / "bcn_keras", copy / "bcn_keras", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", cwd=copy)
        [requirement] = copy.glob("dist/*.whl")
    else:
        for command in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@example.com commit -m test",
        ):
            subprocess.run(["git", *command.split()], cwd=copy, check=True, capture_output=True)
        requirement = f"git+{copy.as_uri()}"
    site = str(tmp_path / "site")
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "-t",
        site,
        requirement,
    )

    where = python(
        "-c", "import bcn_keras; print(bcn_keras.__file__)", cwd=tmp_path, PYTHONPATH=site
    )
    assert where.stdout.startswith(site)
    flags = [f"--data={photos}", f"--backbone={tiny_resnet}", "--image_size=32", "--workdir=run"]
    python("-m", "bcn_keras.train", *flags, cwd=tmp_path, PYTHONPATH=site)
    assert read_json(tmp_path / "run/metrics.json")["top1"] > 0.9
