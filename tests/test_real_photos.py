"""Accuracy floors on real photos, which a wrong normalisation or a shifted label falls through."""

import pytest

import bcn_keras


@pytest.mark.parametrize(("backbone", "floor"), [("dinov2_small", 0.85), ("resnet18", 0.7)])
def test_a_pretrained_backbone_tells_look_alike_birds_apart(birds, tmp_path, backbone, floor):
    run = bcn_keras.fit(birds, tmp_path, backbone=backbone, image_size=168)
    assert run.metrics["balanced_accuracy"] >= floor
    # The stored model, on a way that shares no cache with training.
    answers = run.predict(birds / "test")
    assert sum(answer.label in answer.path for answer in answers) / len(answers) >= floor
