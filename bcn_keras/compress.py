"""Turns a full bilinear run into a low-rank one, and reports size, PSNR and accuracy.

python -m bcn_keras.compress --workdir=runs/bilinear --output=runs/low_rank --rank=8
"""

from typing import Any

from bcn_keras.cli import command
from bcn_keras.training.settings import CompressSettings


def _main(given: dict[str, Any]) -> None:
    with command.loading_tensorflow():
        from bcn_keras.training.compression import compress
    compress(CompressSettings(**given))


if __name__ == "__main__":
    command.run(_main, CompressSettings, __doc__)
