"""Draws a small long-tailed set of look-alike beetles, or a card of them with no labels.

python -m experiments.draw_beetles [--card] FOLDER
"""

import itertools
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SHELLS = {"red": (200, 50, 40), "amber": (230, 160, 30), "green": (60, 150, 70)}
MARKINGS = ("spotted", "striped", "banded", "plain")
SPECIES = list(itertools.product(MARKINGS, SHELLS))
IMAGE_SIZE = 192
TEST_PICTURES_PER_CLASS = 15
PICTURES_PER_SITE = {"meadow": 180, "wood": 120}


def draw_beetle(shell: str, markings: str, rng: np.random.Generator) -> Image.Image:
    """Draws a beetle in a random pose on a random ground.

    Args:
        shell: Its colour, one of `SHELLS`.
        markings: Its pattern, one of `MARKINGS`.
        rng: Varies its shade, its spots, its pose and the ground.
    """
    size = (IMAGE_SIZE, IMAGE_SIZE)
    beetle = Image.new("RGBA", size)
    pen = ImageDraw.Draw(beetle)
    for y in (75, 100, 125):  # The pairs of legs.
        pen.line([(45, y - 10), (96, y), (147, y - 10)], "black", width=4)
    pen.ellipse((80, 38, 112, 70), "black")  # The head.
    shade = SHELLS[shell] + rng.integers(-25, 26, 3)
    pen.ellipse((60, 58, 132, 154), tuple(map(int, shade)))
    _draw_markings(pen, markings, rng)

    ground = Image.fromarray(rng.integers(90, 230, (5, 5, 3), np.uint8)).resize(size)
    beetle = beetle.rotate(rng.uniform(-35, 35), translate=tuple(rng.uniform(-25, 25, 2)))
    ground.paste(beetle, mask=beetle)
    return ground


def _draw_markings(pen: ImageDraw.ImageDraw, markings: str, rng: np.random.Generator) -> None:
    if markings == "spotted":
        for x, y in itertools.product((80, 112), (85, 108, 131)):
            pen.circle((x + int(rng.integers(-3, 4)), y), 5, "black")
    elif markings == "striped":
        for x in (78, 96, 114):
            pen.line([(x, 68), (x, 144)], "black", width=4)
    elif markings == "banded":
        for y in (88, 106, 124):
            pen.line([(64, y), (128, y)], "black", width=4)


def draw_set(folder: Path) -> None:
    """Draws a long-tailed `train` folder and a balanced `test` folder, with a folder per class."""
    rng = np.random.default_rng(0)
    train_counts = rng.permutation(np.geomspace(120, 4, len(SPECIES)).round().astype(int))
    for (markings, shell), train_count in zip(SPECIES, train_counts, strict=True):
        for split, count in (("train", train_count), ("test", TEST_PICTURES_PER_CLASS)):
            class_folder = folder / split / f"{markings}_{shell}"
            class_folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                draw_beetle(shell, markings, rng).save(class_folder / f"{number:03d}.jpg")


def draw_card(folder: Path) -> None:
    """Draws a camera's `card` of unlabelled pictures, with a folder for each site.

    Each site has a long tail of its own. Beside the card, `names.txt` lists the species and
    `truth.csv` gives each picture's.
    """
    rng = np.random.default_rng(1)
    names = [f"{markings} {shell} beetle" for markings, shell in SPECIES]
    truth = ["path,label"]
    for site, count in PICTURES_PER_SITE.items():
        (folder / "card" / site).mkdir(parents=True, exist_ok=True)
        frequencies = rng.permutation(np.geomspace(10, 1, len(SPECIES)))
        labels = rng.choice(len(SPECIES), count, p=frequencies / frequencies.sum())
        for number, label in enumerate(labels):
            markings, shell = SPECIES[label]
            file = f"card/{site}/{number:04d}.jpg"
            draw_beetle(shell, markings, rng).save(folder / file)
            truth.append(f"{file},{names[label]}")
    (folder / "names.txt").write_text("\n".join(names) + "\n")
    (folder / "truth.csv").write_text("\n".join(truth) + "\n")


if __name__ == "__main__":
    draw = draw_card if "--card" in sys.argv else draw_set
    draw(Path(sys.argv[-1]))
