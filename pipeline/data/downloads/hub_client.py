"""The one way to the Hugging Face hub. Its library is slow to import, so that happens late."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.data.downloads.files import DownloadError

_telemetry_lock = threading.RLock()


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """The hub's library has one switch for the whole process, so it is set for the block alone.

    Threads take turns, or one would switch telemetry back on during another's request.
    """
    from huggingface_hub import constants

    with _telemetry_lock:
        before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = before


@contextmanager
def contacting(repository: str) -> Iterator[Any]:
    """The hub's client, with no telemetry. Its failures become one line that names `repository`."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        with _without_telemetry():
            yield HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
    except RepositoryNotFoundError as error:
        raise DownloadError(
            f"hf:{repository} does not exist, or is private or gated. "
            "Check the name, or log in with `hf auth login`."
        ) from error
    except Exception as error:  # the hub's HTTP library, and so its errors, vary with its version
        if type(error) in (OSError, PermissionError) and getattr(error, "errno", None):
            raise  # our own disk
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise DownloadError(
            f"Could not download hf:{repository} ({cause}). Check the connection and try again."
        ) from error


def cached_model_file(repository: str, name: str) -> Path | None:
    """The file `name` of a model `repository`, if the hub's cache has it. It makes no request."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name)
    return Path(found) if isinstance(found, str) else None


def model_file(repository: str, name: str) -> Path:
    """The file `name` of a model `repository`. A cached one is used as it is, with no request."""
    if cached := cached_model_file(repository, name):
        return cached
    with contacting(repository) as hub:
        return Path(hub.hf_hub_download(repository, name))
