import keras
import numpy as np
import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.layers.low_rank_bilinear import LowRankBilinear
from bcn_keras.models.backbones import build_backbone, describe
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.graphs import expand_low_rank_layers
from bcn_keras.models.heads import HEADS
from tests.helpers import normal


@pytest.fixture(scope="module")
def transformer(tiny_dinov2):
    return build_backbone(describe(tiny_dinov2), 32)


@pytest.mark.parametrize("head", ["average", "token", "lrbp", "fused"])
@pytest.mark.parametrize("gaspp", [False, True])
def test_heads_build_with_or_without_the_gate_and_reload(transformer, tmp_path, head, gaspp):
    spec = HEADS[head].of({"gaspp": gaspp, "gaspp_filters": 4})
    model, x = (
        Classifier.build(transformer, spec, 3).as_model(),
        255 * abs(normal(2, 32, 32, 3)),
    )
    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (Classifier.from_model(reloaded).layer("gate") is not None) == gaspp
    assert reloaded(x).shape == (2, 3)
    np.testing.assert_array_equal(reloaded(x), model(x))


def test_impossible_heads_are_refused(tiny_resnet, transformer):
    with pytest.raises(UserError, match="class token"):
        HEADS["token"]().check(describe(tiny_resnet).outputs, "a ResNet")
    with pytest.raises(UserError, match="GB of weights"):
        Classifier.build(transformer, HEADS["maclaurin"](), 100_000)


@pytest.mark.parametrize("head", ["lrbp", "fused"])
def test_an_expanded_head_gives_the_same_answers(transformer, head):
    model = Classifier.build(transformer, HEADS[head](), 3).answering_head()
    model.set_weights([w + 0.1 * abs(normal(*w.shape)) for w in model.get_weights()])
    features = {name: normal(2, *x.shape[1:]) for name, x in model.input.items()}
    copy = expand_low_rank_layers(model)
    assert [x.order for x in copy._flatten_layers() if isinstance(x, LowRankBilinear)] == ["III"]
    for ours, theirs in zip(
        *map(keras.tree.flatten, (copy(features), model(features))), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
