"""What users would run instead, in PyTorch. It runs in the peers' own environment."""

import csv
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import transforms

from experiments.benchmarks.timing import BATCH, SIZE, seconds_per_call, serve

EPOCHS, STEPS = 10, 1000  # The fine-tune gets at least this many of both.
NORMALIZE = [
    transforms.ToTensor(),
    transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
]
PLAIN = transforms.Compose([transforms.Resize(SIZE), transforms.CenterCrop(SIZE), *NORMALIZE])


def _augmented(smallest_area: float) -> Any:
    crop = transforms.RandomResizedCrop(SIZE, scale=(smallest_area, 1.0))
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), *NORMALIZE])


class Pictures(torch.utils.data.Dataset):
    def __init__(self, rows: list[tuple[str, int]], transform: Any) -> None:
        self.rows = rows
        self.transform = transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        path, label = self.rows[row]
        return self.transform(Image.open(path).convert("RGB")), label


def _splits(manifest: str) -> list[list[tuple[str, int]]]:
    with open(manifest, newline="") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["label"] for row in rows})
    return [
        [(row["path"], names.index(row["label"])) for row in rows if row["split"] == split]
        for split in ("train", "test")
    ]


def _backbone(name: str, **options: Any) -> Any:
    if name == "dinov2_small":
        import transformers

        return transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True, **options)
    return model.to(memory_format=torch.channels_last)


def _outputs(forward: Any, rows: list[tuple[str, int]]) -> np.ndarray:
    loader = torch.utils.data.DataLoader(Pictures(rows, PLAIN), BATCH)
    with torch.inference_mode():
        batches = (x.contiguous(memory_format=torch.channels_last) for x, _ in loader)
        return np.concatenate([forward(x).numpy().copy() for x in batches])


def _balanced_accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    weights = 1 / np.bincount(labels)[labels]
    return float(np.average(scores.argmax(axis=1) == labels, weights=weights))


def _labels(rows: list[tuple[str, int]]) -> np.ndarray:
    return np.array([label for _, label in rows])


def _accuracies(logits: np.ndarray, train: list[Any], test: list[Any]) -> dict[str, float]:
    prior = np.log(np.bincount(_labels(train)))
    return {
        "uncorrected": _balanced_accuracy(logits, _labels(test)),
        "balanced_accuracy": _balanced_accuracy(logits - prior, _labels(test)),
    }


def fine_tune(manifest: str) -> dict[str, float]:
    """timm's ResNet-18 under AdamW and a cosine, with the log prior subtracted afterwards."""
    torch.manual_seed(0)
    train, test = _splits(manifest)
    model = _backbone("resnet18", num_classes=max(label for _, label in train) + 1)
    loader = torch.utils.data.DataLoader(
        Pictures(train, _augmented(0.35)), 32, True, drop_last=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    epochs = max(EPOCHS, STEPS // len(loader))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in range(epochs):
        for x, y in loader:
            _train_on(model, optimizer, x.contiguous(memory_format=torch.channels_last), y)
            schedule.step()
    return _accuracies(_outputs(model.eval(), test), train, test)


def _train_on(model: Any, optimizer: Any, x: torch.Tensor, y: torch.Tensor) -> None:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


def speeds(photos: str) -> dict[str, float]:
    """Pictures a second, under the names that `ours.speeds` uses."""
    x = torch.randn(BATCH, 3, SIZE, SIZE).contiguous(memory_format=torch.channels_last)
    y, figures = torch.zeros(BATCH, dtype=torch.long), {}
    small = [(str(path), 0) for path in sorted(Path(photos, "small").iterdir())]

    def measure(name: str, work: Any) -> None:
        figures[name] = BATCH / seconds_per_call(work)

    def backbone_speeds(name: str) -> None:
        model = _backbone(name)
        if name != "dinov2_small":
            optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=1e-4)
            measure(f"training step, {name}", lambda: _train_on(model, optimizer, x, y))
        forward = torch.inference_mode()(model.eval())
        measure(f"features, {name}", lambda: forward(x))
        loader = torch.utils.data.DataLoader(Pictures(small, PLAIN), BATCH)
        measure(
            f"JPEG bytes to scores, {name}",
            lambda: [forward(x.contiguous(memory_format=torch.channels_last)) for x, _ in loader],
        )

    for name in ("resnet18", "resnet50", "dinov2_small"):
        backbone_speeds(name)

    large = [(str(path), 0) for path in sorted(Path(photos, "large").iterdir())]
    workers = torch.get_num_threads()
    loader = torch.utils.data.DataLoader(
        Pictures(large * 6, _augmented(0.08)), BATCH, num_workers=workers
    )
    start = time.perf_counter()
    figures["input pipeline, 12 megapixels"] = sum(len(y) for _, y in loader) / (
        time.perf_counter() - start
    )
    return figures


if __name__ == "__main__":
    serve(fine_tune, speeds)
