"""All requests to the Hugging Face hub. Its library is slow to import, so that happens late."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pipeline.downloads.base import (
    PROBE_WAITS,
    TRANSIENT_STATUSES,
    DownloadError,
    Result,
    Size,
    retrying,
)
from pipeline.downloads.files import has_checksum

# The built-in models, at the commits that the documented figures were measured with.
REVISIONS = {
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}
# Fetched with a model's first file, as a later step may want them when the network has gone.
COMPANIONS = {
    "google/siglip2-base-patch16-224": (
        "config.json",
        "preprocessor_config.json",
        "tokenizer.model",
    )
}

# The hub's library has one telemetry switch for the whole process. Threads take turns, or one would
# switch it back on during another's request.
TELEMETRY, _telemetry_lock = "HF_HUB_DISABLE_TELEMETRY", threading.RLock()


@contextmanager
def contacting(repository: str, has_answered: bool = False) -> Iterator[Any]:
    """The hub's client, with no telemetry. Its failures become one line that names `repository`.

    Silence counts as transient only if the hub `has_answered` before.
    """
    from huggingface_hub import HfApi, constants
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        with _telemetry_lock, ExitStack() as restore:
            restore.callback(setattr, constants, TELEMETRY, getattr(constants, TELEMETRY))
            setattr(constants, TELEMETRY, True)
            yield HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
    except RepositoryNotFoundError as error:
        raise DownloadError(
            f"hf:{repository} does not exist, or is private or gated",
            "Check the name, or log in with `hf auth login`.",
        ) from error
    except Exception as error:  # the hub's HTTP library, and so its errors, vary with its version
        if type(error) in (OSError, PermissionError) and getattr(error, "errno", None):
            raise  # our own disk
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == HTTPStatus.NOT_FOUND:
            raise DownloadError(
                f"hf:{repository} lacks a file or revision that is needed", "Check the name."
            ) from error
        is_silent = status is None and not isinstance(error, ValueError)  # as for an invalid name
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise DownloadError(
            f"Could not download hf:{repository} ({f'HTTP {status}' if status else cause})",
            transient=status in TRANSIENT_STATUSES or (status is None and has_answered),
            unreachable=is_silent,
        ) from error


def ask_hub(repository: str, question: Callable[[Any], Result]) -> Result:
    """Call `question` with the hub's client, with retries. With no network, fail at once."""

    def attempt() -> Result:
        with contacting(repository) as hub:
            return question(hub)

    return retrying(attempt, PROBE_WAITS)


def hub_file(repository: str, name: str, checksum: str | None = None, **options: Any) -> Path:
    """Download a file, after `ask_hub` has had an answer.

    Args:
        repository: OWNER/NAME.
        name: the file's path in it.
        checksum: such as "sha256:…". The hub's client itself compares only sizes.
        options: further arguments of `hf_hub_download`.
    """

    def attempt() -> Path:
        with contacting(repository, has_answered=True) as hub:
            file = Path(hub.hf_hub_download(repository, name, **options))
        if checksum and not has_checksum(file, checksum):
            file.unlink()
            raise DownloadError(f"{name} of hf:{repository} has the wrong checksum", transient=True)
        return file

    return retrying(attempt)


def model_folder() -> Path:
    """The hub's own cache, where models go. HF_HUB_CACHE moves it."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def cached_model_file(repository: str, name: str) -> Path | None:
    """The file `name` of a model `repository`, if the hub's cache has it. It makes no request."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name, revision=REVISIONS.get(repository))
    return Path(found) if isinstance(found, str) else None


def probe_model_file(repository: str, name: str) -> Size:
    """The size of the file `name` of a model `repository`, as the hub states it."""
    from huggingface_hub import hf_hub_url

    def question(hub: Any) -> int:
        revision = REVISIONS.get(repository)
        url = hf_hub_url(repository, name, revision=revision, endpoint=hub.endpoint)
        return hub.get_hf_file_metadata(url=url).size or 0

    size = ask_hub(repository, question)
    return Size(size, size)


def model_file(repository: str, name: str) -> Path:
    """The file `name` of a model `repository`. A cached one is used as it is, with no request."""
    if cached := cached_model_file(repository, name):
        return cached
    probe_model_file(repository, name)  # with no network, the client would retry for 23 s
    revision = REVISIONS.get(repository)
    for companion in COMPANIONS.get(repository, ()):
        hub_file(repository, companion, revision=revision)
    return hub_file(repository, name, revision=revision)
