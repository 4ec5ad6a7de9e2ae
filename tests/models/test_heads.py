import keras
import numpy as np
import pytest

from bcn_keras.backbones import build_backbone, describe
from bcn_keras.errors import UserError
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import HEADS
from bcn_keras.models.settings import HeadName, ModelSettings
from tests.helpers import normal


def test_every_name_has_a_head():
    assert set(HEADS) == set(HeadName.__args__)


@pytest.fixture(scope="module")
def transformer(tiny_dinov2):
    return build_backbone(describe(tiny_dinov2), 32)


@pytest.mark.parametrize("head", ["average", "token", "lrbp", "fused"])
@pytest.mark.parametrize("gaspp", [False, True])
def test_heads_build_with_or_without_the_gate_and_reload(transformer, tmp_path, head, gaspp):
    settings = ModelSettings(head=head, gaspp=gaspp, gaspp_filters=4)
    model, x = (
        Classifier.build(transformer, settings, 3).as_model(),
        255 * abs(normal(2, 32, 32, 3)),
    )
    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (Classifier.from_model(reloaded).layer("gate") is not None) == gaspp
    assert reloaded(x).shape == (2, 3)
    np.testing.assert_array_equal(reloaded(x), model(x))


def test_impossible_heads_are_refused(tiny_resnet, transformer):
    with pytest.raises(UserError, match="class token"):
        Classifier.build(build_backbone(describe(tiny_resnet), 32), ModelSettings(head="token"), 3)
    with pytest.raises(UserError, match="GB of weights"):
        Classifier.build(transformer, ModelSettings(head="maclaurin"), 100_000)
