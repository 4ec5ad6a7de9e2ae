"""Shows that timm's weights give the same features here as in timm.

.peers/bin/python -m experiments.timm_parity save FOLDER    # random timm models and their features
.venv/bin/python -m experiments.timm_parity check FOLDER
"""

import sys
from pathlib import Path

import numpy as np

TIMM_NAMES = {
    "resnet50": "resnet50",
    "resnet152": "resnet152",
    "resnext50": "resnext50_32x4d",
    "resnext101": "resnext101_32x8d",
    "vgg16": "vgg16",
    "mobilenet_v3": "mobilenetv3_large_100",
}
PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 224, 224, 3)).astype(np.float32)
MAX_FEATURE_DIFFERENCE = 1e-4


def save(folder: Path) -> None:
    """Saves the weights of each random timm model, and its features of `PIXELS`. It needs timm."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    mean = torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN)
    std = torch.tensor(timm.data.IMAGENET_DEFAULT_STD)
    inputs = ((torch.from_numpy(PIXELS) / 255 - mean) / std).permute(0, 3, 1, 2)
    folder.mkdir(parents=True, exist_ok=True)
    for name, timm_name in TIMM_NAMES.items():
        model = timm.create_model(timm_name).requires_grad_(False)
        # timm starts each block's last BatchNorm at zero, which would hide the whole block.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.05 * torch.randn_like(parameter)
        model.train()(inputs)  # Moves the BatchNorm averages off their start.
        model.eval()

        arrays = {}
        if name == "vgg16":
            maps = model.features[:-1](inputs)  # Its map is taken before the last pooling.
            fc7 = model.forward_head(model.forward_features(inputs), pre_logits=True)
            arrays["fc7"] = fc7.numpy()
        else:
            maps = model.forward_features(inputs)
        arrays["map"] = maps.permute(0, 2, 3, 1).numpy()
        np.savez(folder / name, **arrays)
        save_file(model.state_dict(), folder / f"{name}.safetensors")


def check(folder: Path) -> None:
    """Prints how far this package's features are from the saved ones, and fails if too far."""
    from bcn_keras.layers import FullyConnectedPooling
    from bcn_keras.models.backbones import build_backbone, describe, hub
    from bcn_keras.models.graphs import for_inference

    worst = 0.0
    for name in TIMM_NAMES:
        spec = describe(name, str(folder / f"{name}.safetensors"))
        backbone = build_backbone(spec, 224)
        theirs = np.load(folder / f"{name}.npz")
        maps = backbone(PIXELS)["map"]
        folded_maps = for_inference(backbone)(PIXELS)["map"]
        pairs = {"map": (maps, theirs["map"]), "folded map": (folded_maps, theirs["map"])}
        if name == "vgg16":
            dense = FullyConnectedPooling()
            dense.build(maps.shape)
            dense.set_weights(hub.vgg_dense_weights(spec))
            pairs["fc7"] = (dense(maps), theirs["fc7"])
        for feature, (ours, expected) in pairs.items():
            gap = float(np.abs(ours - expected).max())
            print(f"{name}, {feature}: differs by {gap:.1e} in values up to {expected.max():.1f}")
            worst = max(worst, gap)
    if worst > MAX_FEATURE_DIFFERENCE:
        sys.exit(1)


if __name__ == "__main__":
    commands = {"save": save, "check": check}
    commands[sys.argv[1]](Path(sys.argv[2]))
