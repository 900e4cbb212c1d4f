"""The settings that belong to the whole process, and that a library call must leave alone."""

import logging
import os
import pickle
import random
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from huggingface_hub import constants
from PIL import Image, ImageFile
from threadpoolctl import threadpool_info

# torch itself hands a pointer to any code that it has compiled through this variable.
TORCHS_OWN = {"_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"}


def snapshot():
    with ThreadPoolExecutor(1) as new_thread:
        threads = torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    cudnn = torch.backends.cudnn
    return {
        "working folder": os.getcwd(),  # noqa: PTH109
        "streams and hooks": (sys.stdout, sys.stderr, sys.excepthook),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "warning filters": list(warnings.filters),
        "Python's generator": hash(random.getstate()),
        "NumPy's generator": hash(pickle.dumps(np.random.get_state())),
        "NumPy's error handling": np.geterr(),
        "torch's generator": hash(torch.get_rng_state().numpy().tobytes()),
        "torch's threads": threads,
        "torch's modes": (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_float32_matmul_precision(),
        ),
        "cuDNN": (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32),
        "the hub's telemetry": constants.HF_HUB_DISABLE_TELEMETRY,
        "Pillow's limits": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "environment": {name: os.environ[name] for name in os.environ.keys() - TORCHS_OWN},
        **{f"log level of {x.name}": x.level for x in loggers if isinstance(x, logging.Logger)},
        **{f"threads of {pool['filepath']}": pool["num_threads"] for pool in threadpool_info()},
    }


@contextmanager
def process_left_as_found():
    """Loggers and thread pools that an import adds within the block are not changes."""
    before = snapshot()
    yield
    after = snapshot()
    changed = {name: (was, after[name]) for name, was in before.items() if after[name] != was}
    if "environment" in changed:  # names alone, as the values may be secret
        was, now = changed["environment"]
        changed["environment"] = {name for name, _ in was.items() ^ now.items()}
    assert not changed, changed
