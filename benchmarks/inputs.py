"""What the contestants work on. It is all made here, as speed does not depend on the pictures."""

from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.datasets.sources import load_split

NETS = {
    "GoogLeNet": "googlenet",
    "ResNet-50": "resnet50",
    "SE-ResNeXt-101": "seresnext101_32x4d",
    "DINOv2-S": "vit_small_patch14_dinov2",
}


def photos(folder: Path, count: int, size: tuple[int, int] = (500, 375)) -> Path:
    """A dataset of the sample's scenes as JPEGs, with grain so that they decode like photos."""
    split, rng = load_split("sample"), np.random.default_rng(0)
    grain = rng.integers(-9, 10, (size[1], size[0], 1), dtype=np.int16)
    rows = rng.permutation(len(split.train))
    for index in range(count):
        row = rows[index % len(rows)]
        path = folder / "train" / split.classes[split.train.labels[row]] / f"{index}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            scene = Image.open(split.root / split.train.paths[row]).convert("RGB").resize(size)
            pixels = (np.asarray(scene) + np.roll(grain, index)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(path, quality=90)
    return folder


def frozen_recipe(folder: Path, arch: str, views: str = "resize = 256") -> Path:
    """Write a recipe into `folder` for the untrained net `arch` with these `views`."""
    output = "feature3" if arch == "googlenet" else "feature"
    path = folder / f"{Path(arch).stem}.toml"
    path.write_text(
        f"views = {{ {views} }}\n"
        f'nets.net = {{ arch = "{arch}", weights = "scratch" }}\n'
        f'heads.svm = {{ kind = "svm", inputs = ["net.{output}"] }}\n'
    )
    return path


def svm_arrays(path: Path) -> Path:
    """Model-F features in SUN397's shape: 397 classes of 50 rows, three blocks of 1,024.

    Classes differ in 256 latent directions of falling strength, under rectified noise.
    """
    if path.exists():
        return path
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(397), 50)
    strengths = np.arange(1, 257) ** -0.35
    loadings = rng.standard_normal((256, 3072)) * (strengths / np.linalg.norm(strengths))[:, None]
    centres = 0.36 * rng.standard_normal((397, 256), dtype="f")
    arrays = {}
    for part in ("train", "test"):
        x = (
            centres[labels] + rng.standard_normal((len(labels), 256), dtype="f")
        ) @ loadings.astype("f")
        x = (x + rng.standard_normal(x.shape, dtype="f") / 2 - 0.3).clip(min=0).reshape(-1, 3, 1024)
        x /= np.linalg.norm(x, axis=2, keepdims=True)
        arrays |= {f"x_{part}": np.sqrt(x).reshape(-1, 3072), f"y_{part}": labels}
    np.savez(path, **arrays)
    return path
