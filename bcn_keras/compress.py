"""Turns a full bilinear run into a low-rank one, and reports size, PSNR and accuracy.

python -m bcn_keras.compress --workdir=runs/bilinear --output=runs/low_rank --rank=8
"""

from bcn_keras.cli import command
from bcn_keras.jobs.options import CompressOptions

if __name__ == "__main__":
    command.run(command.on_run("compress"), CompressOptions, __doc__)
