"""The engines of the frozen pass, and what they do when memory runs out."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bcn_keras
from bcn_keras.features import engine as engines
from bcn_keras.features.keras_engine import KerasEngine
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.models import onnx_graph
from tests.helpers import normal, python, top_scores

NO_TENSORFLOW = """
import sys, bcn_keras
sys.modules["tensorflow"] = sys.modules["keras"] = None
from bcn_keras.features import engine as engines
engines.MIN_WEIGHTS_TO_CONVERT = 0
print(bcn_keras.open_run(sys.argv[1]).predict(sys.argv[2])[0].score)
"""


@pytest.fixture
def _any_size(monkeypatch, empty_cache):
    monkeypatch.setattr(engines, "MIN_WEIGHTS_TO_CONVERT", 0)


def transformer(depth=2, **options):
    pixels = keras.Input((5, 64), name="pixels")
    tokens = keras.layers.Rescaling(1 / 128, -1)(pixels)
    for number in range(depth):
        tokens = TransformerBlock(4, 96, **options, name=f"block_{number}")(tokens)
    model = keras.Model(pixels, {"tokens": tokens})
    model.set_weights([normal(*w.shape, seed=i) / 4 for i, w in enumerate(model.weights)])
    return model


@pytest.mark.usefixtures("_any_size")
def test_hard_activations_are_one_operator_each():
    pixels, x = keras.Input((33,), name="pixels"), np.linspace(-4, 4, 33)
    names = "hard_sigmoid", "hard_silu"
    model = keras.Model(pixels, {name: keras.layers.Activation(name)(pixels) for name in names})
    [outputs] = engines.convert("", model, int8=False)([x])
    np.testing.assert_allclose(outputs["hard_sigmoid"], np.clip(x + 3, 0, 6) / 6, atol=1e-6)
    np.testing.assert_allclose(outputs["hard_silu"], x * np.clip(x + 3, 0, 6) / 6, atol=1e-6)
    assert [each.op_type for each in onnx_graph.to_onnx(model).graph.node].count("HardSigmoid") == 2


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("options", [{}, {"activation": "gelu_tanh"}, {"gated": True}], ids=str)
def test_blocks_match_keras_and_int8_rounds_each_token_on_its_own(options):
    model, tokens = transformer(**options), 128 + 50 * normal(3, 5, 64)
    expected = model(tokens)["tokens"].numpy()
    exact, rounded = (engines.convert("", model, int8) for int8 in (False, True))
    np.testing.assert_allclose([x["tokens"] for x in exact(tokens)], expected, atol=2e-5)
    error = np.linalg.norm([x["tokens"] for x in rounded(tokens)] - expected)
    assert 1e-4 < error / np.linalg.norm(expected) < 0.02


@pytest.mark.usefixtures("_any_size")
def test_weights_that_still_load_but_are_damaged_are_made_again(empty_cache):
    model, tokens = transformer(), 128 + 50 * normal(1, 5, 64)
    [expected] = engines.open_engine("", lambda: model)(tokens)
    [file] = empty_cache.glob("engines/*/weights")
    file.write_bytes(bytes(40_000) + file.read_bytes()[40_000:])
    [outputs] = engines.open_engine("", lambda: model)(tokens)
    np.testing.assert_array_equal(outputs["tokens"], expected["tokens"])


@pytest.mark.usefixtures("_any_size")
def test_a_run_answers_alike_and_then_without_tensorflow(train, finished_run, photos, tmp_path):
    run = bcn_keras.open_run(train(tmp_path / "run"))
    assert list(tmp_path.glob("cache/engines/*/model.onnx"))
    np.testing.assert_allclose(top_scores(run.folder), top_scores(finished_run), atol=1e-4)
    answers = run.predict(photos / "test")
    assert isinstance(run.engine, engines.OnnxEngine)
    np.testing.assert_allclose([a.score for a in answers], top_scores(run.folder), atol=1e-4)
    printed = python("-c", NO_TENSORFLOW, run.folder, answers[0].path)
    assert float(printed.stdout) == pytest.approx(answers[0].score)


@pytest.mark.usefixtures("_any_size")
def test_a_model_is_converted_once_and_again_when_its_graph_is_cut(empty_cache):
    model, made = transformer(1), []
    for name in "aab":
        assert engines.open_engine(name, lambda name=name: made.append(name) or model)
    assert "".join(made) == "ab"
    for graph in empty_cache.glob("engines/*/model.onnx"):
        graph.write_bytes(graph.read_bytes()[:99])
    assert isinstance(engines.open_engine("b", lambda: model), engines.OnnxEngine)


@pytest.mark.usefixtures("_any_size")
def test_a_conversion_that_changes_the_answers_is_not_used(monkeypatch, empty_cache):
    other = onnx_graph.to_onnx(transformer(1))
    monkeypatch.setattr(onnx_graph, "to_onnx", lambda *_: other)
    assert not isinstance(engines.open_engine("", transformer), engines.OnnxEngine)
    assert not list(empty_cache.glob("engines/*"))


@pytest.mark.usefixtures("_any_size")
def test_a_run_answers_where_no_cache_can_be_made(finished_run, photos, empty_cache):
    empty_cache.touch()
    assert bcn_keras.open_run(finished_run).predict(photos / "test/red/0.jpg")[0].label == "red"


def with_room_for(rows, runner):
    forward = runner._forward

    def limited(batch, names):
        if len(tf.nest.flatten(batch)[0]) > rows:
            raise tf.errors.NotFoundError(None, None, "No algorithm worked!")
        return forward(batch, names)

    runner._forward = limited
    return runner


def test_the_batch_is_halved_until_it_fits_and_no_row_is_lost():
    model, tokens = transformer(1), normal(21, 5, 64)
    expected = model(tokens)["tokens"]
    rows = with_room_for(5, KerasEngine(model))(tokens)
    np.testing.assert_allclose([row["tokens"] for row in rows], expected, atol=1e-5)
    with pytest.raises(bcn_keras.UserError, match="--image_size"):
        list(with_room_for(0, KerasEngine(model))(tokens))


def test_a_gpu_that_tensorflow_cannot_use_is_named(finished_run, photos, tmp_path):
    if tf.config.list_physical_devices("GPU"):
        pytest.skip("This machine's GPU is usable.")
    (driver := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4\n")
    driver.chmod(0o755)
    flags = [f"--workdir={finished_run}", f"--images={photos}/test/red/0.jpg"]
    result = python("-m", "bcn_keras.predict", *flags, cwd=tmp_path, PATH=str(tmp_path))
    assert "NVIDIA L4" in result.stderr
    assert 'pip install "tensorflow[and-cuda]==' in result.stderr
