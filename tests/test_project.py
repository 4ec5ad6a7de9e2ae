"""The install, and the README's script."""

import importlib.metadata
import io
import re
import shutil

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from bcn_keras.common.hardware import cores
from tests.helpers import ROOT, TWO_CPUS, python

IN_SCOPE = """
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    exec(open("script.py").read())
assert model.distribute_strategy.num_replicas_in_sync == 2
"""
CHECK = """
test = bcn_keras.load_dataset("photos", split="test", image_size=140)
assert model.evaluate(test, verbose=0)[1] > 0.7
"""


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_pip_would_take_every_pin_on_each_python(version):
    """uv, which installs them, ignores an upper bound on Python."""
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    python = {"python_version": version, "python_full_version": f"{version}.0"}
    checked = 0
    for pin in (Requirement(line) for line in lines if not line.startswith("#")):
        if pin.marker is None or pin.marker.evaluate(python):
            for each in importlib.metadata.distributions(name=pin.name):
                if each.version in pin.specifier:
                    assert version in SpecifierSet(each.metadata.get("Requires-Python", "")), pin
                    checked += 1
    assert checked


def test_nothing_says_to_install_this_package_from_an_index():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("bcn_keras/**/*.py")]
    assert not [x for x in pages if re.search(r"install\W+bcn.keras|bcn.keras\[", x.read_text())]


def test_the_readmes_script_learns_from_real_photos_on_two_replicas(tmp_path, birds):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [script] = [block for block in blocks if "model.fit" in block]
    assert len([line for line in script.splitlines() if line]) <= 15
    (tmp_path / "script.py").write_text(script.replace("224", "140"))  # To save time.
    shutil.copytree(birds, tmp_path / "photos")
    python("-c", TWO_CPUS + IN_SCOPE + CHECK, cwd=tmp_path)


def test_a_containers_quota_limits_the_cores(monkeypatch):
    real = open
    monkeypatch.setattr("os.path.exists", lambda path: path == "/sys/fs/cgroup/cpu.max")
    monkeypatch.setattr(
        "builtins.open",
        lambda path, *more: (
            io.StringIO("100000 100000") if "cpu.max" in str(path) else real(path, *more)
        ),
    )
    assert cores.__wrapped__() == 1
