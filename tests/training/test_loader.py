"""The layout of training batches, mean images, and the cache of resized images."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.config.schema import NetSpec, Solver, Views
from pipeline.datasets.split import Samples
from pipeline.runtime.device import CPU, channels_last
from pipeline.training import loader

VIEWS, MPS = Views(resize=18, crop=16), torch.device("mps")


@pytest.fixture
def decoded(monkeypatch):
    """The files that were decoded. Each is a grey image."""
    files = []

    def read_resized(path, views, strict):
        files.append(path.name)
        return np.full((18, 18, 3), 100, np.uint8)

    monkeypatch.setattr(loader, "read_resized", read_resized)
    return files


@pytest.fixture
def split(tmp_path):
    rows = Samples(np.array(list("abcdefgh")), np.arange(8) % 2, np.zeros(8, "S32"))
    return SimpleNamespace(root=tmp_path, train=rows, val=rows)


def batches(split, device, mean_offsets=None):
    solver = Solver(base_lr=1, max_iter=1, batch_size=4)
    made = loader.TrainLoader(split, VIEWS, NetSpec(arch="net"), solver, 0, device, mean_offsets)
    return [
        next(each)[0] for each in (made.training([[0, 1]]), made.validation(), made.unaugmented(4))
    ]


@pytest.mark.parametrize(
    ("device", "layout"), [(CPU, torch.channels_last), (MPS, torch.contiguous_format)]
)
def test_training_is_channels_last_except_on_mps(split, decoded, monkeypatch, device, layout):
    monkeypatch.setattr(loader, "to_device", lambda tensor, device: tensor)
    to = nn.Module.to
    monkeypatch.setattr(nn.Module, "to", lambda module, device, **options: to(module, **options))
    conv = channels_last(nn.Conv2d(3, 4, 3), device)
    assert all(conv(rgb).is_contiguous(memory_format=layout) for rgb in batches(split, device))
    frozen = channels_last(conv.requires_grad_(False), device)
    assert frozen.weight.is_contiguous(memory_format=torch.channels_last)


def test_a_mean_image_is_subtracted_before_cropping(split, decoded):
    by_row = np.broadcast_to(np.arange(18, dtype=np.float32)[:, None, None] * 20, (18, 18, 3))
    augmented, *centres = (rgb * 255 for rgb in batches(split, CPU, by_row))
    torch.testing.assert_close(augmented.diff(dim=2), torch.full((2, 3, 15, 16), -20.0))
    for centre in centres:
        assert centre[0, 0, :6, 0].tolist() == pytest.approx([80, 60, 40, 20, 0, -20])


@pytest.mark.parametrize(
    ("capacity", "processes", "kept"), [(8, 1, 8), (8, 4, 2), (32, 4, 8), (7, 1, 0)]
)
def test_a_machines_processes_divide_the_cache(
    split, decoded, monkeypatch, capacity, processes, kept
):
    monkeypatch.setattr(loader, "IMAGE_CACHE_BYTES", capacity * 18 * 18 * 3)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    images = loader.ResizedImages(split, split.train, VIEWS)
    for row in [*range(8)] * 2:
        images[row]
    assert len(decoded) == 16 - kept
