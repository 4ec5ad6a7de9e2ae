"""The workloads that users would run instead, in PyTorch. They run in the peers' own environment.

Each returns pictures a second. Those that `ours.py` has too give their figures the same names.
"""

from functools import partial
from pathlib import Path
from typing import Any

import peft
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torchvision.transforms import v2

from experiments.benchmarks.timing import (
    ADAPTER_RANK,
    BATCH_SIZE,
    GPU_BATCH_SIZES,
    GPU_STEPS_PER_CALL,
    IMAGE_SIZE,
    INAT_CLASSES,
    INPUT_BATCH_SIZE,
    NUM_CLASSES,
    RESNETS,
    STUDENT,
    TRANSFORMERS,
    input_costs,
    run_workload,
    seconds_per_call,
)

SMALL_BATCH_SIZE = 4


class PhotoDataset(torch.utils.data.Dataset):
    """Photos that are decoded and transformed at each read.

    Args:
        rows: Each photo's path and label.
        transform: Turns a decoded photo into a tensor.
        decode: Reads a photo. By default Pillow does.
    """

    def __init__(self, rows: list[tuple[str, int]], transform: Any, decode: Any = None) -> None:
        self.rows = rows
        self.transform = transform
        self.decode = decode or (lambda path: Image.open(path).convert("RGB"))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        path, label = self.rows[row]
        return self.transform(self.decode(path)), label


def _load_backbone(name: str) -> Any:
    """Loads a pretrained model from transformers, or from timm in channels-last order."""
    if name in TRANSFORMERS:
        model = transformers.AutoModel.from_pretrained(TRANSFORMERS[name])
        return getattr(model, "vision_model", model)
    tag = "mobilenetv3_large_100.ra_in1k" if name == STUDENT else f"{name}.a1_in1k"
    model = timm.create_model(tag, pretrained=True)
    return model.to(memory_format=torch.channels_last)


def _random_pixels(name: str) -> torch.Tensor:
    """Returns a random batch in the memory order of the named backbone."""
    pixels = torch.randn(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE)
    if name in TRANSFORMERS:
        return pixels
    return pixels.contiguous(memory_format=torch.channels_last)


def _forward_speed(forward: Any, pixels: torch.Tensor) -> float:
    """Returns the pictures a second of a forward pass on this batch."""
    return len(pixels) / seconds_per_call(partial(forward, pixels))


def passes() -> dict[str, float]:
    """Returns the speed of each frozen transformer, whose passes are nearly all a probe's time."""
    pixels = torch.randn(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE)
    models = {name: torch.inference_mode()(_load_backbone(name).eval()) for name in TRANSFORMERS}
    return {name: _forward_speed(model, pixels) for name, model in models.items()}


def features() -> dict[str, float]:
    """Returns each frozen backbone's speed, in float32 at the better of two batch sizes."""
    figures = {}
    for name in (*RESNETS, *TRANSFORMERS):
        model = _load_backbone(name).eval()
        pixels = _random_pixels(name)
        forward = torch.inference_mode()(model.forward_features if name in RESNETS else model)
        speeds = [_forward_speed(forward, pixels[:size]) for size in (SMALL_BATCH_SIZE, BATCH_SIZE)]
        figures[f"features, {name}, float32"] = max(speeds)
        if name in TRANSFORMERS:
            model.to(torch.bfloat16)
            # A CPU without bfloat16 emulates it, slowly.
            size = SMALL_BATCH_SIZE if torch.cpu._is_avx512_bf16_supported() else 1
            speed = _forward_speed(forward, pixels[:size].bfloat16())
            figures[f"features, {name}, bfloat16"] = speed
    return figures


def training() -> dict[str, float]:
    """Returns the speed of training the ResNets, the student, and DINOv2's adapters."""
    figures = {}
    for name in RESNETS:
        model = _load_backbone(name)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)
        figures[f"training step, {name}"] = _training_speed(name, model, optimizer)

    student = _load_backbone(STUDENT)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4)
    figures[f"training step, {STUDENT}"] = _training_speed(STUDENT, student, optimizer)

    figures["adapter step, dinov2_small"] = _adapter_training_speed("dinov2_small")
    return figures


def _adapter_training_speed(name: str) -> float:
    """Returns the pictures a second of training a transformer's adapters and a linear head."""
    backbone = _load_backbone(name)
    head = torch.nn.Linear(backbone.config.hidden_size, NUM_CLASSES)
    adapted = peft.get_peft_model(
        backbone, peft.LoraConfig(r=ADAPTER_RANK, target_modules="all-linear")
    )

    def classify(pixels: torch.Tensor) -> torch.Tensor:
        return head(adapted(pixels).pooler_output)

    parameters = [*adapted.parameters(), *head.parameters()]
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return _training_speed(name, classify, torch.optim.AdamW(trained, lr=1e-4))


def _training_speed(name: str, model: Any, optimizer: Any) -> float:
    """Returns the pictures a second of training steps on a model with the named backbone."""
    labels = torch.zeros(BATCH_SIZE, dtype=torch.long)
    pixels = _random_pixels(name)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()

    return BATCH_SIZE / seconds_per_call(step)


def pipeline(photos: str, way: str) -> dict[str, float]:
    """Returns the cost of decoding, augmenting and batching the photos, with no model.

    Args:
        photos: A folder of class folders.
        way: `usual` for Pillow and float tensors, as in torchvision's ImageNet example. `fastest`
            for its own decoder and transforms of bytes, which leave the rest to the GPU.
    """
    rows = [(str(path), 0) for path in sorted(Path(photos).glob("*/*"))] * 10**3
    steps = [v2.RandomResizedCrop(IMAGE_SIZE), v2.RandomHorizontalFlip()]
    if way == "usual":
        normalize = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        steps += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalize]
        dataset = PhotoDataset(rows, v2.Compose(steps))
    else:
        decode = partial(torchvision.io.decode_image, mode="RGB")
        dataset = PhotoDataset(rows, v2.Compose(steps), decode)
    workers = torch.get_num_threads()
    return input_costs(
        iter(torch.utils.data.DataLoader(dataset, INPUT_BATCH_SIZE, num_workers=workers))
    )


def gpu_step() -> dict[str, float]:
    """Returns the pictures a second of timm's compiled ResNet-50 on a GPU, for each batch size."""
    return {f"mixed_bfloat16, batch {size}": _gpu_training_speed(size) for size in GPU_BATCH_SIZES}


def _gpu_training_speed(batch_size: int) -> float:
    torch.backends.cudnn.benchmark = True
    model = timm.create_model("resnet50", num_classes=INAT_CLASSES)
    model = model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)
    compiled = torch.compile(model)
    pixels = torch.randn(batch_size, 3, IMAGE_SIZE, IMAGE_SIZE, device="cuda")
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    labels = torch.arange(batch_size, device="cuda")

    def take_steps() -> None:
        for _ in range(GPU_STEPS_PER_CALL):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(compiled(pixels), labels)
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()

    return GPU_STEPS_PER_CALL * batch_size / seconds_per_call(take_steps)


if __name__ == "__main__":
    run_workload(passes, features, training, pipeline, gpu_step)
