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
SIDE = 192
TEST_PER_CLASS = 15
SITES = {"meadow": 180, "wood": 120}


def draw_beetle(shell: str, markings: str, rng: np.random.Generator) -> Image.Image:
    beetle = Image.new("RGBA", (SIDE, SIDE))
    pen = ImageDraw.Draw(beetle)
    for y in (75, 100, 125):
        pen.line([(45, y - 10), (96, y), (147, y - 10)], "black", 4)
    pen.ellipse((80, 38, 112, 70), "black")
    pen.ellipse((60, 58, 132, 154), tuple(map(int, SHELLS[shell] + rng.integers(-25, 26, 3))))
    if markings == "spotted":
        for x, y in itertools.product((80, 112), (85, 108, 131)):
            pen.circle((x + int(rng.integers(-3, 4)), y), 5, "black")
    for offset in (-18, 0, 18):
        if markings == "striped":
            pen.line([(96 + offset, 68), (96 + offset, 144)], "black", 4)
        if markings == "banded":
            pen.line([(64, 106 + offset), (128, 106 + offset)], "black", 4)

    ground = Image.fromarray(rng.integers(90, 230, (5, 5, 3), np.uint8)).resize((SIDE, SIDE))
    beetle = beetle.rotate(rng.uniform(-35, 35), translate=tuple(rng.uniform(-25, 25, 2)))
    ground.paste(beetle, mask=beetle)
    return ground


def draw_set(folder: Path) -> None:
    rng = np.random.default_rng(0)
    species = list(itertools.product(MARKINGS, SHELLS))
    counts = rng.permutation(np.geomspace(120, 4, len(species)).round().astype(int))
    for (markings, shell), count in zip(species, counts, strict=True):
        for split, pictures in (("train", count), ("test", TEST_PER_CLASS)):
            place = folder / split / f"{markings}_{shell}"
            place.mkdir(parents=True, exist_ok=True)
            for number in range(pictures):
                draw_beetle(shell, markings, rng).save(place / f"{number:03d}.jpg")


def draw_card(folder: Path) -> None:
    """Each site has a long tail of its own."""
    rng, species = np.random.default_rng(1), list(itertools.product(MARKINGS, SHELLS))
    names, truth = [f"{markings} {shell} beetle" for markings, shell in species], ["path,label"]
    for site, count in SITES.items():
        (folder / "card" / site).mkdir(parents=True, exist_ok=True)
        shares = rng.permutation(np.geomspace(10, 1, len(species)))
        for number, kind in enumerate(rng.choice(len(species), count, p=shares / shares.sum())):
            markings, shell = species[kind]
            draw_beetle(shell, markings, rng).save(
                folder / (file := f"card/{site}/{number:04d}.jpg")
            )
            truth.append(f"{file},{names[kind]}")
    (folder / "names.txt").write_text("\n".join(names) + "\n")
    (folder / "truth.csv").write_text("\n".join(truth) + "\n")


if __name__ == "__main__":
    (draw_card if "--card" in sys.argv else draw_set)(Path(sys.argv[-1]))
