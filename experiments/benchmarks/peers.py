"""What users would run instead, in PyTorch. It runs in the peers' own environment."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import peft
import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms

from experiments.benchmarks.timing import (
    ADAPTER_RANK,
    BATCH,
    CLASSES,
    PASSES,
    RESNETS,
    SIZE,
    STUDENT,
    TRANSFORMERS,
    seconds_per_call,
    serve,
)

NORMALIZE = [
    transforms.ToTensor(),
    transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
]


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
    tag = "mobilenetv3_large_100.ra_in1k" if name == STUDENT else f"{name}.a1_in1k"
    model = timm.create_model(tag, pretrained=True)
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


def features(_: str) -> dict[str, float]:
    """Pictures a second, under the names that `ours` uses, at the better of two batch sizes."""
    figures = {}
    for name in (*RESNETS, *TRANSFORMERS):
        model, x = _backbone(name).eval(), _pixels(name)
        forward = torch.inference_mode()(model.forward_features if name in RESNETS else model)
        speeds = (n / seconds_per_call(partial(forward, x[:n])) for n in (4, BATCH))
        figures[f"features, {name}, float32"] = max(speeds)
        if name in TRANSFORMERS:
            model.to(torch.bfloat16)
            count = 4 if torch.cpu._is_avx512_bf16_supported() else 1  # Others emulate it, slowly.
            seconds = seconds_per_call(partial(forward, x[:count].bfloat16()))
            figures[f"features, {name}, bfloat16"] = count / seconds
    return figures


def _pixels(name: str) -> torch.Tensor:
    x = torch.randn(BATCH, 3, SIZE, SIZE)
    return x if name in TRANSFORMERS else x.contiguous(memory_format=torch.channels_last)


def training(_: str) -> dict[str, float]:
    def speed(name: str, model: Any, optimizer: Any) -> float:
        labels = torch.zeros(BATCH, dtype=torch.long)
        return BATCH / seconds_per_call(partial(_train_on, model, optimizer, _pixels(name), labels))

    figures = {}
    for name in RESNETS:
        model = _backbone(name)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=1e-4)
        figures[f"training step, {name}"] = speed(name, model, optimizer)
    student = _backbone(STUDENT)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4)
    figures[f"training step, {STUDENT}"] = speed(STUDENT, student, optimizer)
    backbone = _backbone("dinov2_small")
    head = torch.nn.Linear(backbone.config.hidden_size, CLASSES)
    adapted = peft.get_peft_model(
        backbone, peft.LoraConfig(r=ADAPTER_RANK, target_modules="all-linear")
    )
    trained = [each for each in (*adapted.parameters(), *head.parameters()) if each.requires_grad]
    figures["adapter step, dinov2_small"] = speed(
        "dinov2_small", lambda x: head(adapted(x).pooler_output), torch.optim.AdamW(trained, 1e-4)
    )
    return figures


def pipeline(photos: str) -> dict[str, float]:
    rows = [(str(path), 0) for path in sorted(Path(photos).iterdir())] * PASSES
    loader = torch.utils.data.DataLoader(
        Pictures(rows, _augmented(0.08)), BATCH, num_workers=torch.get_num_threads()
    )
    start = time.perf_counter()
    count = sum(len(labels) for _, labels in loader)
    return {"input pipeline, 12 megapixels": count / (time.perf_counter() - start)}


if __name__ == "__main__":
    serve(passes, features, training, pipeline)
