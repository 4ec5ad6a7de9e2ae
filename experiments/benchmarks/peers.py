"""What users would run instead, in PyTorch. It runs in the peers' own environment."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms

from experiments.benchmarks.timing import BATCH, SIZE, seconds_per_call, serve

TRANSFORMERS = {
    "dinov2_small": "facebook/dinov2-small",
    "siglip2_base": "google/siglip2-base-patch16-224",
}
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


def _backbone(name: str) -> Any:
    if name in TRANSFORMERS:
        model = transformers.AutoModel.from_pretrained(TRANSFORMERS[name])
        return getattr(model, "vision_model", model)
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True)
    return model.to(memory_format=torch.channels_last)


def _train_on(model: Any, optimizer: Any, x: torch.Tensor, y: torch.Tensor) -> None:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


def passes() -> dict[str, float]:
    """Pictures a second through each frozen transformer, which is nearly all of a probe's time."""
    x = torch.randn(BATCH, 3, SIZE, SIZE)
    models = {name: torch.inference_mode()(_backbone(name).eval()) for name in TRANSFORMERS}
    return {name: BATCH / seconds_per_call(partial(model, x)) for name, model in models.items()}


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
    serve(passes, speeds)
