"""One net's outputs, as HDF5 shards whose rows are keyed by the images' hashes."""

import json
import os
import resource
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from pipeline.runtime.console import log
from pipeline.store.artefacts import DamagedFile, Info, creating_hdf5, open_hdf5
from pipeline.store.hashes import aliases, sha256

SHARDS = "[!.]*.h5"
SHARD_BYTES = 64 << 20
Arrays = Mapping[str, np.ndarray]  # output: float32 [rows, views, dim]


@dataclass
class _Shard:
    path: Path
    info: Info
    hashes: np.ndarray
    arrays: dict[str, tuple[int, tuple[int, ...]]]  # output: (offset in the file, shape)
    file: IO[bytes] | None = None  # if it is held open
    is_verified: bool = False
    is_lost: bool = False

    def read(self, output: str, rows: np.ndarray) -> np.ndarray:
        """The `rows` of `output`. Mapping the file reads scattered rows far faster than h5py."""
        offset, shape = self.arrays[output]
        return np.memmap(self.file or self.path, "<f4", "r", offset, shape)[rows]

    def read_views(self, output: str, wanted: Iterable[tuple[int, int, np.ndarray]]) -> None:
        """Fill each (row, view, vector) of `wanted`. A mapping would read far around each."""
        offset, (_, views, dim) = self.arrays[output]
        with nullcontext(self.file) if self.file else self.path.open("rb") as file:
            for row, view, vector in wanted:
                start = offset + 4 * dim * (row * views + view)
                if os.preadv(file.fileno(), [vector.data], start) != vector.nbytes:
                    raise DamagedFile(self.path, "features")


class FeatureStore:
    """The shards that `folders` hold at the time of opening, and those that are added later.

    A shard's checksum is verified when one of its rows is first wanted. The rows of a shard that
    is damaged or has gone count as missing, and so are computed again.
    """

    holds_files = False  # whether verified shards stay open, and so readable if they are deleted

    def __init__(self, *folders: Path) -> None:
        self._folders = folders
        self._shards: list[_Shard] = []
        self._scratch: IO[bytes] | None = None
        self._index: tuple[np.ndarray, np.ndarray] | None = None
        self._starts = [0]
        self._scan()

    def _scan(self) -> None:
        known = {shard.path for shard in self._shards}
        for folder in self._folders:
            # Listed again, as another process may merge shards before they are opened.
            while found := set(folder.glob(SHARDS)) - known:
                known |= found
                for path in sorted(found):
                    self.add_shard(path)

    def _append(self, shard: _Shard) -> None:
        self._shards.append(shard)
        self._starts.append(self._starts[-1] + len(shard.hashes))
        self._index = None

    def add_shard(self, path: Path) -> None:
        """Take in the shard `path`, unless it is damaged or has gone."""
        try:
            with open_hdf5(path, "features", whole=False) as (file, info):
                arrays = {name: (d.id.get_offset(), d.shape) for name, d in file["outputs"].items()}
                self._append(_Shard(path, info, file["hash"][:], arrays))
        except DamagedFile:
            _set_aside(path)
        except FileNotFoundError:  # such as a link to a run that has been deleted
            pass

    def add_for_now(self, hashes: np.ndarray, outputs: Arrays) -> None:
        """Hold the `outputs` of the images `hashes` in a temporary file, until the process ends."""
        self._scratch = self._scratch or tempfile.TemporaryFile()  # noqa: SIM115
        arrays = {}
        for name, values in outputs.items():
            arrays[name] = (self._scratch.seek(0, 2), values.shape)
            self._scratch.write(values.astype("<f4").tobytes())
        self._scratch.flush()
        self._append(_Shard(Path(), {}, hashes, arrays, self._scratch, is_verified=True))

    @property
    def infos(self) -> list[Info]:
        """Each shard's description."""
        return [shard.info for shard in self._shards]

    @property
    def hashes(self) -> np.ndarray:
        """The hashes that are known to have a row, sorted."""
        return self._sorted()[0]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """(views, dim) of each output."""
        return {name: shape[1:] for name, (_, shape) in self._shards[0].arrays.items()}

    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        if self._index is None:
            columns = [np.empty(0, "S32"), *(shard.hashes for shard in self._shards)]
            sound = np.array([not shard.is_lost for shard in self._shards], dtype=bool)
            places = np.flatnonzero(np.repeat(sound, np.diff(self._starts)))
            hashes, firsts = np.unique(np.concatenate(columns)[places], return_index=True)
            self._index = hashes, places[firsts]
        return self._index

    def locate(self, hashes: np.ndarray) -> np.ndarray:
        """The place of each of the images `hashes` for `read`, or -1 where it has no row."""
        places = self._places(hashes)
        if self._shards and (places < 0).any() and self._index_aliases(hashes[places < 0]):
            places = self._places(hashes)
        shards = [self._shards[owner] for owner in np.unique(self._owners(places[places >= 0]))]
        if all(list(map(self._verify, shards))):
            return places
        self._scan()  # pruning and merging move rows to new shards
        return self.locate(hashes)

    def _index_aliases(self, hashes: np.ndarray) -> bool:
        """Index those `hashes` that have a row under an alias, and return whether any has."""
        positions, others = aliases(hashes)
        found = self._places(others)
        if has_any := bool((found >= 0).any()):
            known, places = self._sorted()
            known, firsts = np.unique(
                np.append(known, hashes[positions[found >= 0]]), return_index=True
            )
            self._index = known, np.append(places, found[found >= 0])[firsts]
        return has_any

    def _places(self, hashes: np.ndarray) -> np.ndarray:
        known, places = self._sorted()
        if not len(known):
            return np.full(len(hashes), -1)
        nearest = np.searchsorted(known, hashes).clip(max=len(known) - 1)
        return np.where(known[nearest] == hashes, places[nearest], -1)

    def _verify(self, shard: _Shard) -> bool:
        if not shard.is_verified:
            try:
                with open_hdf5(shard.path, "features"):
                    shard.file = _hold_open(shard) if self.holds_files else None
                shard.is_verified = True
            except (DamagedFile, FileNotFoundError) as error:
                shard.is_lost, self._index = True, None
                if isinstance(error, DamagedFile):
                    _set_aside(shard.path)
        return shard.is_verified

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


def _hold_open(shard: _Shard) -> IO[bytes]:
    """Open `shard` for as long as it is in use. The limit on open files is raised to fit."""
    file = shard.path.open("rb")
    weakref.finalize(shard, file.close)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * file.fileno():
        with suppress(ValueError, OSError):
            wanted = min(2 * soft, hard) if hard > 0 else 2 * soft
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return file


def _set_aside(path: Path) -> None:
    log(f"{path} is damaged. Its features are computed again when they are needed.")
    with suppress(OSError):  # where nothing can be written, it is passed over each time
        path.replace(path.with_name(f".{path.name}.damaged"))


def write_shard(folder: Path, info: Info, hashes: np.ndarray, outputs: Arrays) -> Path:
    """Write the `outputs` of the images `hashes` as one shard in `folder`, described by `info`.

    Its name is a hash of all that it holds, so a name never gets other bytes.
    """
    arrays = {"hash": hashes} | {f"outputs/{name}": outputs[name] for name in sorted(outputs)}
    layout = json.dumps([info, {name: (a.shape, a.dtype.str) for name, a in arrays.items()}])
    content = [np.ascontiguousarray(values).data for values in arrays.values()]
    path = folder / f"{sha256([layout.encode(), *content])[:16]}.h5"
    with creating_hdf5(path, "features", info) as file:
        # All are made before any is filled, which puts their headers at the start of the file.
        for name, values in arrays.items():
            file.create_dataset(name, values.shape, values.dtype)
        for name, values in arrays.items():
            file[name][...] = values
    return path
