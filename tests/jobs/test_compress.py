import numpy as np
import pytest
from PIL import Image

import bcn_keras
from bcn_keras.common.errors import UserError
from tests.helpers import normal, python, read_json


def test_a_full_bilinear_run_becomes_a_low_rank_one(train, tmp_path):
    flags = {
        "head": "bilinear",
        "bilinear_root": "before",
        "map_stage": "both",
        "head_epochs": 5,
        "prior_correction": 0.5,
    }
    full, small = train(tmp_path / "full", **flags), tmp_path / "small"
    sizes = ["--rank=32,2", "--reduced_dim=16,3"]
    result = python("-m", "bcn_keras.compress", f"--workdir={full}", f"--output={small}", *sizes)
    assert "PSNR" in result.stdout

    x = 128 + 50 * normal(4, 32, 32, 3)
    np.testing.assert_allclose(
        bcn_keras.load_model(small)(x), bcn_keras.load_model(full)(x), atol=1e-3
    )
    stored = {"head": "lrbp", "rank": 32, "reduced_dim": 16, "map_stage": "last"}
    assert read_json(small / "run.json")["flags"].items() >= stored.items()
    before, lossless, *_, smallest = read_json(small / "compression.json")
    assert before["top1"] == lossless["top1"] == read_json(full / "metrics.json")["top1"]
    assert lossless["psnr"] > 100 > smallest["psnr"]
    assert (before["head_bytes"], smallest["head_bytes"]) == (4 * (3 * 256 + 3), 4 * (48 + 18 + 3))
    assert Image.open(small / "compression.png").width > 500

    with pytest.raises(UserError, match="not empty"):
        bcn_keras.open_run(full).compress(full)
    with pytest.raises(UserError, match="16 at most"):
        bcn_keras.open_run(full).compress(tmp_path / "wide")


def test_other_heads_are_refused(finished_run, tmp_path):
    with pytest.raises(UserError, match="--bilinear_root=before"):
        bcn_keras.open_run(finished_run).compress(tmp_path)
