"""What a job runs on."""

from dataclasses import dataclass
from typing import Literal

from bcn_keras.options import Options, option


@dataclass(frozen=True)
class HardwareSettings(Options):
    """Hardware"""

    strategy: Literal["auto", "single", "mirrored", "multi_worker"] = option(
        "auto",
        "auto is mirrored where there are several GPUs or CPU replicas. multi_worker spans the "
        "machines that TF_CONFIG names.",
    )
    cpu_replicas: int = option(1, "Splits the CPU into this many logical devices.", 1, 64)
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] = option(
        "float32", "The arithmetic of the backbone and the gate in the full stage."
    )
    feature_precision: Literal["float32", "bfloat16", "int8"] = option(
        "float32",
        "The arithmetic of a frozen transformer on a CPU. bfloat16 needs a CPU that has it, and "
        "int8 runs on any. Each is faster, and is kept only if float32 gives the same answers.",
    )
    xla: bool | None = option(
        None, "Compile the full stage's step with XLA. Default: on one GPU alone, as Keras does."
    )
    accumulation_steps: int = option(
        1, "Takes each batch in this many passes, to fit a small memory.", 1
    )
    checkpoint_minutes: float = option(10.0, "The time between two checkpoints.", 0)
