"""One net's outputs, as HDF5 shards whose rows are keyed by image content."""

import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import DamagedFile, Info, creating_hdf5, open_hdf5

SHARDS = "[!.]*.h5"
SHARD_BYTES = 64 << 20
Arrays = Mapping[str, np.ndarray]  # output: float32 [rows, views, dim]


@dataclass
class _Shard:
    file: Path | IO[bytes]
    info: Info
    hashes: np.ndarray
    arrays: dict[str, tuple[int, tuple[int, ...]]]  # output: (offset in the file, shape)
    is_verified: bool = False
    is_damaged: bool = False

    @classmethod
    def open(cls, path: Path) -> "_Shard":
        with open_hdf5(path, "features", whole=False) as (file, info):
            arrays = {name: (d.id.get_offset(), d.shape) for name, d in file["outputs"].items()}
            return cls(path, info, file["hash"][:], arrays)

    def read(self, output: str, rows: np.ndarray) -> np.ndarray:
        """The datasets are contiguous, and mapping them reads scattered rows far faster."""
        offset, shape = self.arrays[output]
        with self._still_there():
            return np.memmap(self.file, "<f4", "r", offset, shape)[rows]

    def read_views(self, output: str, wanted: Iterable[tuple[int, int, np.ndarray]]) -> None:
        """Fill each (row, view, vector) of `wanted`. A mapping would read far around each."""
        offset, (_, views, dim) = self.arrays[output]
        assert isinstance(self.file, Path)
        with self._still_there(), self.file.open("rb", buffering=0) as file:
            for row, view, vector in wanted:
                file.seek(offset + 4 * dim * (row * views + view))
                if file.readinto(vector.data) != vector.nbytes:
                    raise DamagedFile(self.file, "features")

    @contextmanager
    def _still_there(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise UserError(
                f"{self.file} was removed meanwhile, as by `store prune`: run the command again."
            ) from None


class FeatureStore:
    """The shards that `folders` hold at the time of opening, and those that are added later.

    A shard's checksum is verified when one of its rows is first wanted. A damaged shard is set
    aside, so that its rows count as missing and are computed again.
    """

    def __init__(self, *folders: Path) -> None:
        self._shards: list[_Shard] = []
        self._scratch: IO[bytes] | None = None
        self._index: tuple[np.ndarray, np.ndarray] | None = None
        self._starts = [0]
        for path in (path for folder in folders for path in sorted(folder.glob(SHARDS))):
            try:
                self._append(_Shard.open(path))
            except DamagedFile:
                _set_aside(path)
            except FileNotFoundError:  # a link to a run that has been deleted
                continue

    def _append(self, shard: _Shard) -> None:
        self._shards.append(shard)
        self._starts.append(self._starts[-1] + len(shard.hashes))
        self._index = None

    def add_shard(self, path: Path) -> None:
        """Take in the shard that was just written to `path`."""
        self._append(_Shard.open(path))

    def add_for_now(self, hashes: np.ndarray, outputs: Arrays) -> None:
        """Hold the `outputs` of the images `hashes` in a nameless file, which ends with us."""
        self._scratch = self._scratch or tempfile.TemporaryFile()  # noqa: SIM115
        arrays = {}
        for name, values in outputs.items():
            arrays[name] = (self._scratch.seek(0, 2), values.shape)
            self._scratch.write(values.astype("<f4").tobytes())
        self._scratch.flush()
        self._append(_Shard(self._scratch, {}, hashes, arrays, is_verified=True))

    @property
    def infos(self) -> list[Info]:
        """Each shard's description."""
        return [shard.info for shard in self._shards]

    @property
    def hashes(self) -> np.ndarray:
        """The images that have a row, sorted."""
        return self._sorted()[0]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """(views, dim) of each output."""
        return {name: shape[1:] for name, (_, shape) in self._shards[0].arrays.items()}

    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        if self._index is None:
            columns = [np.empty(0, "S32"), *(shard.hashes for shard in self._shards)]
            sound = np.array([not shard.is_damaged for shard in self._shards], dtype=bool)
            places = np.flatnonzero(np.repeat(sound, np.diff(self._starts)))
            hashes, firsts = np.unique(np.concatenate(columns)[places], return_index=True)
            self._index = hashes, places[firsts]
        return self._index

    def locate(self, hashes: np.ndarray) -> np.ndarray:
        """The place of each of the images `hashes` for `read`, or -1 where it has no row."""
        known, known_places = self._sorted()
        if not len(known):
            return np.full(len(hashes), -1)
        nearest = np.searchsorted(known, hashes).clip(max=len(known) - 1)
        places = np.where(known[nearest] == hashes, known_places[nearest], -1)
        for owner in np.unique(self._owners(places[places >= 0])):
            self._verify(self._shards[owner])
        return places if self._index else self.locate(hashes)

    def _verify(self, shard: _Shard) -> None:
        if not shard.is_verified and isinstance(shard.file, Path):
            try:
                with open_hdf5(shard.file, "features"):
                    shard.is_verified = True
            except DamagedFile:
                shard.is_damaged, self._index = True, None
                _set_aside(shard.file)

    def _owners(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, places, side="right") - 1

    def read(self, output: str, places: np.ndarray) -> np.ndarray:
        """float32 [len(places), views, dim] of `output`, at `places` that `locate` gave."""
        result = np.empty((len(places), *self.shapes[output]), np.float32)
        owners = self._owners(places)
        for owner in np.unique(owners):
            wanted = owners == owner
            result[wanted] = self._shards[owner].read(output, places[wanted] - self._starts[owner])
        return result

    def read_views(self, output: str, places: np.ndarray, views: np.ndarray) -> np.ndarray:
        """float32 [len(places), dim] of `output`: view `views[i]` at `places[i]`, and no other."""
        result = np.empty((len(places), self.shapes[output][1]), "<f4")
        wanted = defaultdict(list)
        columns = self._owners(places).tolist(), places.tolist(), views.tolist(), result
        for owner, place, view, vector in zip(*columns, strict=True):
            wanted[owner].append((place - self._starts[owner], view, vector))
        for owner, vectors in wanted.items():
            self._shards[owner].read_views(output, vectors)
        return result

    def rows_of(self, hashes: np.ndarray) -> Iterator[tuple[np.ndarray, Arrays]]:
        """The stored images among `hashes`, with all their outputs, a shard's worth at a time."""
        places = self.locate(hashes)
        present = np.argsort(places)[(places < 0).sum() :]
        if len(present):
            step = max(1, SHARD_BYTES // sum(4 * int(np.prod(s)) for s in self.shapes.values()))
            for rows in np.split(present, range(step, len(present), step)):
                yield hashes[rows], {name: self.read(name, places[rows]) for name in self.shapes}


def _set_aside(path: Path) -> None:
    log(f"{path} is damaged. Its features are computed again when they are needed.")
    with suppress(OSError):  # where nothing can be written, it is passed over each time
        path.replace(path.with_name(f".{path.name}.damaged"))


def write_shard(folder: Path, info: Info, hashes: np.ndarray, outputs: Arrays) -> Path:
    """Write the `outputs` of the images `hashes` as one shard in `folder`, described by `info`."""
    path = folder / f"{hashlib.sha256(hashes.tobytes()).hexdigest()[:16]}.h5"
    with creating_hdf5(path, "features", info) as file:
        # All are made before any is filled, which puts their headers at the start of the file.
        arrays = {"hash": hashes} | {f"outputs/{n}": a for n, a in outputs.items()}
        for name, values in arrays.items():
            file.create_dataset(name, values.shape, values.dtype)
        for name, values in arrays.items():
            file[name][...] = values
    return path
