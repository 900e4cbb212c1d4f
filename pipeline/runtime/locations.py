"""Where the toolkit keeps things outside a run."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def workspace() -> Path:
    """The folder of runs: PIPELINE_WORKSPACE, or else ./features."""
    return Path(os.environ.get("PIPELINE_WORKSPACE") or "features").expanduser().absolute()


def cache() -> Path:
    """Downloads, image hashes and prepared nets: all of it can be made again."""
    folder = os.environ.get("PIPELINE_CACHE") or user_cache_path("scene-pipeline")
    return Path(folder).expanduser().absolute()


def bundled(name: str) -> Path:
    """The data folder `name`: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
