"""The toolkit as a contestant: the code that its commands run, in a long job's steady state.

Each public function sets up, and returns one round's work: a function that gives the number of
items done and a note.
"""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

from pipeline.cli import ENVIRONMENT

os.environ.update(ENVIRONMENT | os.environ.copy())  # before torch is imported, as the command does

import numpy as np
import torch

from pipeline import Predictor
from pipeline.config.loading import load_recipe
from pipeline.config.schema import HeadSettings
from pipeline.encoding import extraction
from pipeline.encoding.engine import Engine, batch_size_for
from pipeline.encoding.extraction import streamed
from pipeline.encoding.lazy_net import LazyNet
from pipeline.experiments.dataset import prepare_split
from pipeline.experiments.steps.svm import score_arrays
from pipeline.heads.base import resolve_head
from pipeline.heads.classifier import Classifier
from pipeline.heads.discriminant import DiscriminantHead
from pipeline.nets.factory import load_pretrained
from pipeline.runtime.device import best_device, best_dtype, channels_last
from pipeline.runtime.threads import keep_freed_memory
from pipeline.store.features import write_shard
from pipeline.tagging.zero_shot import SIGLIP, VIEWS
from pipeline.training.loader import TrainLoader
from pipeline.training.loop import Training, train
from pipeline.training.losses import NetObjective
from pipeline.training.optimizers import parameter_groups
from pipeline.training.schedule import Schedule

keep_freed_memory()
DEVICE = best_device()
LONG_JOB = 200_000


def _engine(recipe, n_images):
    dtype = best_dtype(DEVICE) if recipe.precision == "auto" else recipe.precision
    net = load_pretrained(recipe.nets["net"], None, recipe.views.crop, range(205))
    engine = Engine(net, recipe.views, dtype, DEVICE)
    batch = batch_size_for(recipe.views, DEVICE)
    compiled = engine.expect(n_images)
    return engine, batch, f"{dtype}, {'compiled' if compiled else 'not compiled'}"


def extract(recipe_file, folder, job_size=LONG_JOB, *sets):
    """Extraction of the images in `folder`, as in a job of `job_size`, with overrides `sets`."""
    recipe = load_recipe(recipe_file, sets=sets)
    split = prepare_split(folder, None, 1, recipe)
    engine, _, note = _engine(recipe, int(job_size))
    encoder = SimpleNamespace(views=recipe.views, engine=engine)
    files, hashes = list(map(str, split.files(split.train))), split.train.hashes

    def work():
        with tempfile.TemporaryDirectory() as store:
            for chunk in extraction.extract({"net": encoder}, files, hashes, strict=False):
                write_shard(Path(store), {}, chunk.hashes, chunk.outputs["net"])
        return len(split.train), note

    return work


def net_alone(recipe_file, count):
    """The recipe's net on `count` images in memory."""
    engine, batch, note = _engine(load_recipe(recipe_file), LONG_JOB)
    images = list(np.random.default_rng(0).integers(0, 256, (batch, 256, 256, 3), dtype=np.uint8))
    batches = [images] * (int(count) // batch)
    return lambda: (batch * len(list(streamed(np.asarray, engine, batches, DEVICE))), note)


def ceiling(recipe_file, passes=1):
    """A net's arithmetic, done as the convolution that the processor is best at."""
    engine = _engine(load_recipe(recipe_file), 0)[0]
    dtype = getattr(torch, best_dtype(DEVICE))
    flops = int(passes) * engine.flops_per_image()
    x, weight = (
        torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((8, 256, 28, 28), (256, 256, 3, 3))
    )

    def convolve(_):
        return 2 * torch.conv2d(x, weight, padding=1).numel() * weight[0].numel()

    return lambda: (
        sum(streamed(int, convolve, [[]] * 100, DEVICE)) / flops,
        f"{flops / 1e9:.1f} GFLOP an image",
    )


def finetune(recipe_file, folder, steps):
    """`steps` of a recipe's fine-tuning on the images in `folder`."""
    recipe = load_recipe(recipe_file, sets=[f"solver.max_iter={steps}", "solver.base_lr=1e-9"])
    spec, split = recipe.nets["scene"], prepare_split(folder, None, 1, recipe)
    net, dtype = load_pretrained(spec, None, 224, split.classes), best_dtype(DEVICE)
    job = Training(
        "net",
        channels_last(NetObjective(net, spec, 0), DEVICE),
        parameter_groups(net, spec.param),
        Schedule(spec.solver, len(split.train)),
        TrainLoader(split, recipe.views, spec, spec.solver, 0, DEVICE).training,
        seed=0,
        device=DEVICE,
        dtype=dtype,
    )
    return lambda: (train(job)[-1]["step"] * job.schedule.batch, dtype)


def svm(arrays, solver):
    """Fitting and scoring the .npz `arrays` with `solver`."""
    return lambda: (397, f"top-1 {score_arrays(Path(arrays), solver=solver):.2f}")


def _predicting(net, head, views, files):
    labels = list(map(str, range(100)))
    predictor = Predictor(net, Classifier(head), views, labels)
    predictor.expect(LONG_JOB)
    (encoder,) = predictor.encoders.values()
    return lambda: (len(predictor.predict(files)), encoder.dtype)


def predict(folder):
    """Prediction with DINOv2-S and an SVM on the JPEGs in `folder`, four times over."""
    recipe = load_recipe("frozen-fast")
    net = LazyNet.pretrained(recipe.nets["dinov2"], 224)
    cls, settings = resolve_head(recipe.heads["dinov2"])
    head = cls.build(settings, (384, 384), 100)
    return _predicting({"dinov2": net}, head, recipe.views, sorted(Path(folder).rglob("*.jpg")) * 4)


def tag(folder):
    """The JPEGs in `folder` through SigLIP 2, scored against 100 labels."""
    net = LazyNet.pretrained(SIGLIP, 224)
    head = DiscriminantHead(HeadSettings(kind="linear", inputs=["siglip.feature"]), [768], 100)
    files = sorted(Path(folder).rglob("*.jpg"))
    return _predicting({"siglip": net}, head, VIEWS, files)
