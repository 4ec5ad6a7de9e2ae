"""Fixtures. TensorFlow is imported only by those that need it: the layer tests also run on JAX."""

import gc
import json
import os
import socket
import sys
from pathlib import Path

import hypothesis
import pytest

from bcn_keras.common.runtime import ENVIRONMENT
from tests import helpers

os.environ.update(ENVIRONMENT)
EXAMPLES = 3 if os.getenv("KERAS_BACKEND") == "jax" else 15  # JAX compiles each new shape.
hypothesis.settings.register_profile(
    "quick", max_examples=EXAMPLES, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The manual's tests are the longest. At the end they would leave the other worker idle."""
    items.sort(key=lambda item: item.path.parent.name != "tests")


def pytest_collection_finish():
    """Each full collection would walk all of TensorFlow's modules again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["BCN_KERAS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded_layers():
    """So that no test's weights depend on which tests ran before it."""
    if "keras" in sys.modules:
        from bcn_keras.common.seeding import seed_new_layers

        seed_new_layers(0)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BCN_KERAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data():
    """The folder with grocery/, birds/, annotations/ and formats/."""
    folder = os.environ.get("BCN_KERAS_TEST_DATA", "")
    if not (folder and Path(folder).is_dir()):
        pytest.skip("BCN_KERAS_TEST_DATA names no folder of real photos.")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    helpers.draw_classes(folder / "train", helpers.TRAIN_COUNTS)
    helpers.draw_classes(folder / "test", helpers.TEST_COUNTS, seed=1)
    return folder


@pytest.fixture(scope="session")
def birds(real_data, tmp_path_factory):
    return helpers.copy_birds(real_data, tmp_path_factory.mktemp("birds"))


@pytest.fixture(scope="session", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    from tests.browsing import start_browser

    with start_browser(request.param, tmp_path_factory.mktemp("downloads")) as browser:
        yield browser


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    """TensorFlow Datasets, with its data in a folder of the test's own."""
    module = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(module.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    return module


@pytest.fixture
def start_workers(tmp_path):
    """Starts two Pythons with these arguments as a cluster. Each has a cache of its own."""
    started = []

    def start(*commands):
        with socket.socket() as one, socket.socket() as two:
            for listener in (one, two):
                listener.bind(("127.0.0.1", 0))
            ports = [listener.getsockname()[1] for listener in (one, two)]
        cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
        for index, arguments in enumerate(commands):
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            environment = {
                "TF_CONFIG": json.dumps(config),
                "BCN_KERAS_CACHE": f"{tmp_path}/cache{index}",
            }
            started.append(
                helpers.start_python(*arguments, "--strategy=multi_worker", **environment)
            )
        return started[-2:]

    yield start
    for worker in started:
        worker.kill()


def _preset(tmp_path_factory, class_name, **config):
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    folder = tmp_path_factory.mktemp("preset")
    getattr(keras_hub.models, class_name)(**config).save_to_preset(str(folder))
    return str(folder)


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    return _preset(
        tmp_path_factory,
        "ResNetBackbone",
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64, 16],
        stackwise_num_blocks=[1, 1],
        stackwise_num_strides=[1, 2],
        block_type="basic_block",
    )


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    shape = {"image_shape": (32, 32, 3), "position_embedding_shape": (64, 64, 3)}
    sizes = {"num_layers": 2, "hidden_dim": 16, "num_heads": 2, "intermediate_dim": 24}
    return _preset(tmp_path_factory, "DINOV2Backbone", patch_size=8, **sizes, **shape)


@pytest.fixture(scope="session")
def one_patch_backbone(tmp_path_factory):
    """Its mean feature is nearly a random projection of the pixels, so it keeps their geometry."""
    shape = {"image_shape": (32, 32, 3), "position_embedding_shape": (64, 64, 3)}
    sizes = {"num_layers": 1, "hidden_dim": 96, "num_heads": 2, "intermediate_dim": 24}
    return _preset(tmp_path_factory, "DINOV2Backbone", patch_size=32, **sizes, **shape)


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    from tests.checkpoints import save_siglip

    return save_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture
def narrow_fc(monkeypatch):
    from bcn_keras.layers import FullyConnectedPooling

    monkeypatch.setattr(FullyConnectedPooling.__init__, "__defaults__", (512, 0.5))


@pytest.fixture(scope="session")
def train(photos, tiny_resnet):
    """Trains a tiny model in this process, and gives the run's folder."""
    import bcn_keras

    def run(workdir, report=False, **flags):
        usual = {"data": str(photos), "backbone": tiny_resnet, "image_size": 32, "batch_size": 8}
        usual |= {"recipe": "quick", "keep_checkpoints": True}  # Tests compare their states.
        with pytest.MonkeyPatch.context() as patch:
            if not report:  # It takes longer to draw than the model to train.
                patch.setattr("bcn_keras.reports.report.render", lambda *_: "")
            bcn_keras.fit(**usual | {"workdir": workdir} | flags)
        return workdir

    return run


@pytest.fixture(scope="session")
def finished_run(train, tmp_path_factory):
    """Of the automatic recipe."""
    return train(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def overlapping_run(train, one_patch_backbone, tmp_path_factory):
    """Its classes, `defect` and `sound`, overlap. Beside it lie `data` and a new `season`."""
    folder = tmp_path_factory.mktemp("overlapping")
    patterns = helpers.normal(2, 4, 4, 3) * 0.25
    for name, seed in (("data/train", 0), ("data/test", 1), ("season", 2)):
        helpers.draw_mosaics(folder / name, patterns, per_class=120, noise=1.2, seed=seed)
        (folder / name / "0").rename(folder / name / "defect")
        (folder / name / "1").rename(folder / name / "sound")
    flags = {"backbone": one_patch_backbone, "head": "average", "min_recall": "defect:0.95"}
    return train(folder / "run", report=True, data=str(folder / "data"), **flags)


@pytest.fixture(scope="session")
def one_replica_run(train, tmp_path_factory):
    """What other strategies must repeat. One full step: over many, rounding flips some ReLU."""
    flags = {"recipe": "none", "head": "lrbp", "head_epochs": 9, "epochs": 1, "batch_size": 40}
    bcn = {"regularizer": "bcn", "bcn_strength": 5.0, "bcn_squared_anchor": True}
    flags["learning_rate"] = 1e-3
    return train(tmp_path_factory.mktemp("run"), freeze_batch_norm=True, **flags, **bcn)
