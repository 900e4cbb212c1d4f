"""`make bench`: the toolkit beside its peers, as Markdown tables. It needs a quiet machine."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

from benchmarks import inputs
from benchmarks.race import Contestant, race
from pipeline.runtime import locations

FOLDER = locations.cache() / "benchmarks"
CAFFE = os.environ.get("CAFFE_PYTHON")
# GoogLeNet's widths of 1x1, 3x3_reduce, 3x3, 5x5_reduce, 5x5 and pool_proj.
INCEPTIONS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}
LAYERS = list(INCEPTIONS.items())
IMAGES = {"googlenet": 64, "resnet50": 32}  # a round's; the slower nets get 24
LONGER = 4  # the fast contestants get this many times more, so that rounds last about as long
CEILING = "The processor's ceiling"


def _with_torch(function: str, *arguments: object) -> list[Contestant]:
    return [
        Contestant("Plain PyTorch", f"peers:{function}", (*arguments, "plain")),
        Contestant(
            "PyTorch, autocast and channels last", f"peers:{function}", (*arguments, "tuned")
        ),
    ]


def _photos(count: int) -> Path:
    return inputs.photos(FOLDER / f"photos-{count}", count)


def tagging(rounds: int) -> None:
    """Time JPEG files to tags with SigLIP 2, over `rounds`."""
    contestants = [
        Contestant(name, "siglip_peers:tag", (peer, FOLDER, _photos(count)))
        for name, peer, count in [
            ("Plain transformers, float32", "transformers", 16),
            ("ONNX Runtime's int8", "onnx_runtime", 32),
            ("OpenVINO's int8", "openvino", 32),
        ]
    ]
    contestants.append(Contestant("Ours", "ours:tag", (_photos(48),)))
    race("JPEG files to tags: SigLIP 2", "Images", contestants, rounds)


def extraction(rounds: int) -> None:
    """Time JPEG files to HDF5 for each net, over `rounds`."""
    for title, arch in inputs.NETS.items():
        count, recipe = IMAGES.get(arch, 24), inputs.frozen_recipe(FOLDER, arch)
        contestants = [
            *_with_torch("torch_extract", arch, _photos(count)),
            Contestant("Ours", "ours:extract", (recipe, _photos(LONGER * count))),
            Contestant(CEILING, "ours:ceiling", (recipe,)),
        ]
        race(f"JPEG files to HDF5: {title}", "Images", contestants, rounds)


def nets(rounds: int) -> None:
    """Time each net alone, on batches in memory, over `rounds`."""
    for title, arch in inputs.NETS.items():
        count = IMAGES.get(arch, 24) // 2
        contestants = [
            *_with_torch("torch_alone", arch, count),
            Contestant("ONNX Runtime", "peers:onnx_runtime", (arch, count, FOLDER)),
            Contestant("OpenVINO", "peers:openvino", (arch, LONGER * count, FOLDER)),
            Contestant(
                "Ours", "ours:net_alone", (inputs.frozen_recipe(FOLDER, arch), LONGER * count)
            ),
        ]
        if arch == "googlenet":
            contestants.insert(2, Contestant("Caffe", "caffe_peer:net_alone", (LAYERS, 8), CAFFE))
        race(f"The net alone: {title}", "Images", contestants, rounds)


def variants(rounds: int) -> None:
    """Time what each fallback or option costs, over `rounds`."""
    recipe = inputs.frozen_recipe(FOLDER, "resnet50")
    short, long = ((recipe, _photos(64), size) for size in (0, 10**6))
    contestants = [
        Contestant("Plain PyTorch", "peers:torch_extract", ("resnet50", _photos(32), "plain")),
        Contestant("Ours, float32, no compiler", "ours:extract", (*short, "precision=float32")),
        Contestant("Ours, float32", "ours:extract", (*long, "precision=float32")),
        Contestant("Ours, no compiler", "ours:extract", short),
        Contestant(
            "Ours, partial convolution", "ours:extract", (*long, "nets.net.partial_conv=true")
        ),
        Contestant("Ours", "ours:extract", long),
    ]
    race("JPEG files to HDF5: ResNet-50 with less", "Images", contestants, rounds)
    arch = inputs.NETS["DINOv2-S"]
    exact = (inputs.frozen_recipe(FOLDER, arch), _photos(48), 0, "precision=float32")
    contestants = [
        Contestant("Plain PyTorch", "peers:torch_extract", (arch, _photos(24), "plain")),
        Contestant("Ours, float32, no compiler", "ours:extract", exact),
    ]
    race("JPEG files to HDF5: DINOv2-S with less", "Images", contestants, rounds)
    ten = (recipe, _photos(12), 0, "views.count=10")
    contestants = [
        Contestant("Ten crops", "ours:extract", ten),
        Contestant("Ten pooled windows", "ours:extract", (*ten, "views.dense=true")),
    ]
    race("Ten views: ResNet-50", "Images", contestants, rounds)


def finetune(rounds: int) -> None:
    """Time fine-tuning GoogLeNet, over `rounds`."""
    contestants = [
        *_with_torch("torch_finetune", "googlenet", _photos(64), 1),
        Contestant("Caffe", "caffe_peer:finetune", (LAYERS, 1), CAFFE),
        Contestant("Ours", "ours:finetune", ("gms2f", _photos(64), LONGER)),
        Contestant(CEILING, "ours:ceiling", (inputs.frozen_recipe(FOLDER, "googlenet"), 3)),
    ]
    race("Fine-tuning GoogLeNet at batch 20", "Images", contestants, rounds)


def prototxt(rounds: int) -> None:
    """Time extraction and fine-tuning of the Caffe net that PROTOTXT names, over `rounds`."""
    if not (arch := os.environ.get("PROTOTXT")):
        print("\nPROTOTXT names no Caffe net: not run.")
        return
    arch, recipe = str(Path(arch).resolve()), FOLDER / "finetune.toml"
    contestants = [
        *_with_torch("torch_extract", arch, _photos(128)),
        Contestant("Ours", "ours:extract", (inputs.frozen_recipe(FOLDER, arch), _photos(256), 0)),
    ]
    race(f"JPEG files to HDF5: {Path(arch).name}", "Images", contestants, rounds)
    recipe.write_text(
        f'nets.scene = {{ arch = "{arch}", weights = "scratch", solver = '
        "{ base_lr = 1, batch_size = 20, max_iter = 1, momentum = 0.9, weight_decay = 5e-4 } }\n"
        'heads.scene = { kind = "product", inputs = ["scene.logits"] }\n'
    )
    contestants = [
        *_with_torch("torch_finetune", arch, _photos(64), LONGER),
        Contestant("Ours", "ours:finetune", (recipe, _photos(64), LONGER)),
    ]
    race(f"Fine-tuning {Path(arch).name} at batch 20", "Images", contestants, rounds)


def svm(rounds: int) -> None:
    """Time the SVM solvers, over a third of `rounds`."""
    arrays = os.environ.get("SVM_ARRAYS") or inputs.svm_arrays(FOLDER / "svm.npz")
    contestants = [
        Contestant("Stock LIBLINEAR", "peers:stock_liblinear", (arrays,)),
        Contestant("LinearSVC, with LIBLINEAR's settings", "peers:linear_svc", (arrays,)),
        Contestant("Ours, liblinear", "ours:svm", (arrays, "liblinear"), has_workers=True),
        Contestant("Ours, gram", "ours:svm", (arrays, "gram")),
    ]
    title = "One-vs-rest SVM: 19,850 x 3,072, 397 classes"
    race(title, "Classes", contestants, max(1, rounds // 3), warm_up=False)


def predict(rounds: int) -> None:
    """Time predicting on 12 MP JPEGs, over `rounds`."""
    folder = inputs.photos(FOLDER / "photos-12mp", 16, (4000, 3000))
    contestants = [
        Contestant("timm and PyTorch", "peers:torch_predict", (folder,)),
        Contestant("Ours, frozen-fast", "ours:predict", (folder,)),
    ]
    race("Predicting on 12 MP JPEGs", "Images", contestants, rounds)


def scaling(rounds: int) -> None:
    """Time a small net on 1,000 and 10,000 images, so that all else weighs as much as it can."""
    recipe = inputs.frozen_recipe(FOLDER, "test_resnet")
    sizes = [
        Contestant(f"{n} images", "ours:extract", (recipe, _photos(n), 0)) for n in (1000, 10_000)
    ]
    race("Extraction at ten times the images", "Images", sizes, 1, warm_up=False)


def startup(rounds: int) -> None:
    """Time `--help` and `status`, over twice `rounds` and one."""
    print("\n### Start-up\n\n| | Seconds |\n| --- | --- |")
    for word in ("--help", "status"):
        times = []
        for _ in range(2 * rounds + 1):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "pipeline", word], capture_output=True, check=True
            )
            times.append(time.perf_counter() - start)
        print(f"| `pipeline {word}` | {statistics.median(times):.2f} |")


NET_PARTS = (tagging, extraction, nets, variants, finetune, prototxt)
PARTS = {f.__name__: f for f in (*NET_PARTS, svm, predict, scaling, startup)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", type=click.IntRange(1), default=5)
def main(parts: tuple[str, ...], rounds: int) -> None:
    """Run these `parts`, or all, for `rounds` each."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    for part in parts or PARTS:
        PARTS[part](rounds)


if __name__ == "__main__":
    main()
