"""What a user asked for, and what a run remembers about how it was made."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field

from pipeline.config.schema import DType, Recipe, Settings
from pipeline.runtime import FeatureDType
from pipeline.store.artefacts import digest


class Request(Settings):
    """The options of `finetune`."""

    dataset: str
    recipe: str
    split: int = 1
    root: str | None = None
    weights: str | None = None
    sets: tuple[str, ...] = ()
    seed: int = 0
    name: str | None = None

    @property
    def data(self) -> tuple[str, Path | None, int]:
        """The dataset, root and split, as `load_split` takes them."""
        return self.dataset, Path(self.root) if self.root else None, self.split

    def command(self, verb: str = "finetune") -> str:
        """The command line that gives this request to the command `verb`."""
        words = ["pipeline", verb]
        for key, value in self.stated("sets").items():
            words += [f"--{key}", str(value)]
        for assignment in self.sets:
            words += ["--set", assignment]
        return shlex.join(words)

    def run_name(self, dataset_name: str) -> str:
        """The run's name: --name, or else one that tells it apart from other variants."""
        if self.name:
            return self.name
        parts = [dataset_name, f"split{self.split}", Path(self.recipe).name.removesuffix(".toml")]
        if self.seed:
            parts.append(f"seed{self.seed}")
        variant = [Path(self.weights).name.partition(".")[0]] if self.weights else []
        # The order of --set matters only within one key, and a stable sort keeps that.
        sets = sorted(self.sets, key=lambda assignment: assignment.partition("=")[0])
        variant += [re.sub(r"^[^=]*\.", "", assignment) for assignment in sets]
        if variant:
            parts += ["-".join(variant)[:48], digest(self.weights, sets)[:6]]
        return re.sub(r"[^\w.+-]+", "_", "-".join(parts)).lstrip(".-")


class NetRecord(Settings):
    """How one of a run's nets began, and the hashes that tell whether it is up to date."""

    key: str  # of everything that shapes the net
    id: str = ""  # of the finished weights
    weights: str  # where it started: a catalogue name, a hub repository or a file's name
    weights_hash: str
    published: bool  # fetched by name, not a file that the user gave
    int8: bool = False  # its features are computed in int8, whatever the run's precision


class HeadRecord(Settings):
    """A head's settings and step, recorded so that `status` needs neither torch nor a plug-in."""

    settings: dict[str, Any]  # those that differ from the defaults
    shared_settings: dict[str, Any] | None  # what else in the recipe shapes it
    step: str  # the command that fits it


class Record(Settings):
    """The content of `run.json`."""

    request: Request
    recipe: Recipe
    precision: DType
    nets: dict[str, NetRecord]
    heads: dict[str, HeadRecord]
    fingerprint: str  # of the whole split
    fit_fingerprint: str  # of the training and validation rows
    source: str  # the dataset's name, or its absolute path
    source_root: str | None  # --root, absolute
    images: str  # the folder that the split's paths start from
    workspace: str  # where the workspace lay when these paths were written
    stamp: str  # of the image files' sizes and times, or empty
    versions: dict[str, str]
    forcing: bool = False  # a command with --force has begun and not yet ended
    ready: bool = False  # every net is finished
    extracted: str = ""  # the key of the last finished extraction
    classes_only: bool = True  # no tag and no image of no class was read, as up to release 0.2
    # Set on load. The stored rows hold while their files do, whatever the dataset now lists.
    keeps_rows: bool = Field(default=False, exclude=True)

    def dtype_of(self, net: str) -> FeatureDType:
        """The number format that the features of `net` are computed in."""
        return "int8" if self.nets[net].int8 else self.precision


def flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of the nested `table` that are not None, by the dotted keys that --set takes."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
