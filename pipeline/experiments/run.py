"""One experiment's folder: the only code that knows its paths or judges what is stale."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from pipeline.config.schema import HeadSpec, Recipe
from pipeline.encoding import features_key
from pipeline.experiments.record import HeadRecord, Record
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import DamagedFile, Info, digest, read_info, read_json, save_json
from pipeline.store.atomic import sweep, write_bytes
from pipeline.store.migrations import head_from_version_1, run_from_version_1

State = Literal["done", "stale", "missing"]
# An SVM fitted with other options is kept as HEAD@OPTIONS. No name in a recipe has this sign.
KEPT = "@"


class MissingFeatures(UserError):
    """Some images of `run` have lost their features."""

    def __init__(self, run: "Run") -> None:
        super().__init__(f"Some features are gone. Run: {run.command('extract-features')}")
        self.run = run


class Run:
    """The run `name` in the folder `workspace`. It need not exist yet."""

    def __init__(self, workspace: Path, name: str) -> None:
        if not re.fullmatch(r"\w[\w.+-]{0,199}", name):
            raise UserError(f"{name!r} cannot name a run: use letters, digits and . _ + - only.")
        self.workspace, self.name = workspace, name
        self.folder = workspace / "runs" / name
        self.record_path = self.folder / "run.json"
        self.split_path = self.folder / "split.h5"
        self.report_path = self.folder / "report.html"
        self.joint_head_path = self.folder / "nets" / "joint-head.safetensors"
        self.unfinished_folder = self.folder / "unfinished"
        self.curves_folder = self.folder / "curves"
        self.progress_path = self.folder / "progress.json"
        self.lock_path = self.folder / ".lock"
        self._holds_lock = False

    @cached_property
    def record(self) -> Record:
        """What `run.json` holds."""
        try:
            stored = read_json(self.record_path, "run")
            return Record.model_validate(run_from_version_1(stored))
        except (ValidationError, KeyError):
            raise UserError(f"{self.record_path} has been edited: undo that.") from None

    @property
    def recipe(self) -> Recipe:
        """The recipe as it was when `finetune` last ran."""
        return self.record.recipe

    def save(self, record: Record) -> None:
        """Write `record` to `run.json`."""
        save_json(self.record_path, "run", record.model_dump(mode="json"))
        self.record = record

    def update(self, **changes: Any) -> None:
        """Save the record with these `changes` to its fields."""
        self.save(self.record.model_copy(update=changes))

    def reload(self) -> None:
        """Read the record again when it is next needed."""
        self.__dict__.pop("record", None)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the run against other processes for the block. Such blocks may nest."""
        from pipeline.store.locks import try_lock  # `status` seldom needs it, and saves the import

        if self._holds_lock:
            yield
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with try_lock(self.lock_path, f"working on run {self.name}"):
            sweep(self.folder)
            self.progress_path.unlink(missing_ok=True)  # a killed training leaves it
            self.reload()
            self._holds_lock = True
            try:
                yield
            finally:
                self._holds_lock = False

    @property
    def is_in_use(self) -> bool:
        """Whether another process is working on the run."""
        from pipeline.store.locks import is_locked

        return not self._holds_lock and self.lock_path.exists() and is_locked(self.lock_path)

    @contextmanager
    def undone_if_refused(self) -> Iterator[None]:
        """Put the record and split back if the block raises a UserError before any work is stored.

        The caller holds the run's lock.
        """

        def work() -> set[Path]:
            return set(self.folder.glob("*/**/*.*")) - set(self.curves_folder.rglob("*"))

        plans = self.record_path, self.split_path
        before, work_before = {p: p.read_bytes() for p in plans if p.exists()}, work()
        try:
            yield
        except UserError:
            if work() == work_before:
                for path in plans:
                    if path not in before:
                        path.unlink(missing_ok=True)
                    elif not path.exists() or path.read_bytes() != before[path]:
                        write_bytes(path, before[path])
                if not before and not work_before:
                    shutil.rmtree(self.folder)
                self.reload()
            raise

    def command(self, verb: str) -> str:
        """The command line that does the step `verb` on this run."""
        if verb == "finetune":
            return self.record.request.command()
        return f"pipeline {verb} --run {shlex.quote(self.name)}"

    def _advice(self, verb: str) -> str:
        if self.is_in_use:
            return "Another process is working on the run: wait for it. See: pipeline status"
        return f"Run: {self.command(verb)}"

    def relocated(self, path: str) -> Path:
        """Where a recorded path is now. It may have been moved or copied with the workspace."""
        moved = Path(
            os.path.normpath(self.workspace / os.path.relpath(path, self.record.workspace))
        )
        given = Path(self.record.request.root or self.record.request.dataset).expanduser()
        stays = given.is_absolute() and Path(path).exists()
        return moved if moved.exists() and not stays else Path(path)

    # Nets

    def net_folder(self, net: str) -> Path:
        """The folder of `net`: in the run if it is fine-tuned, else shared by the workspace."""
        if self.recipe.is_tuned(net):
            return self.folder / "nets" / net
        arch = re.sub(r"[^\w.-]", "_", self.recipe.nets[net].arch_name)
        return self.workspace / "frozen" / f"{arch}-{self.record.nets[net].key}"

    def net_path(self, net: str) -> Path:
        """The weights file of `net`."""
        return self.net_folder(net) / "net.safetensors"

    def net_state(self, net: str) -> State:
        """Whether `net` is stored as the record describes it."""
        return _state(self.net_path(net), "net", self.record.nets[net].key)

    def find_cached_run(self, nets: list[str]) -> Path | None:
        """The folder of any run that already holds the same fine-tuned `nets`, undamaged."""
        keys = {self.net_path(n).relative_to(self.folder): self.record.nets[n].key for n in nets}
        for folder in sorted(self.workspace.glob("runs/*/")):
            with suppress(UserError):  # another run's damage is no reason to stop this one
                if all(_state(folder / path, "net", key) == "done" for path, key in keys.items()):
                    for path in keys:
                        read_info(folder / path, "net", verified=True)
                    return folder
        return None

    def discard_training(self) -> None:
        """Delete the snapshots, curves, fine-tuned nets and heads."""
        results = self.curves_folder, self.folder / "heads", self.folder / "nets"
        for folder in (self.unfinished_folder, *results):
            if folder.exists():
                shutil.rmtree(folder)

    def end_forcing(self) -> None:
        """Mark the --force command as finished, so that repeating it starts anew."""
        if self.record.forcing:
            with self.locked():
                self.update(forcing=False)

    @property
    def is_ready(self) -> bool:
        """Whether `finetune` has finished."""
        return self.record.ready and all(self.net_path(net).exists() for net in self.recipe.nets)

    def require_nets(self) -> None:
        """Refuse to go on unless `finetune` has finished."""
        if not self.is_ready:
            raise UserError(f"Run {self.name} is not fine-tuned yet. {self._advice('finetune')}")

    # Features

    def features_key(self, net: str) -> str:
        """A hash of everything that shapes the features of `net`."""
        return features_key(self.record.nets[net].id, self.recipe.views, self.record.dtype_of(net))

    def features_folder(self, net: str) -> Path:
        """Where the shards of `net` lie."""
        return self.net_folder(net) / f"features-{self.features_key(net)}"

    @property
    def extraction_key(self) -> str:
        """A hash of the split and of every net's features key."""
        return digest(self.record.fingerprint, [self.features_key(n) for n in self.recipe.nets])

    @property
    def features_state(self) -> State:
        """Whether `extract-features` has finished for this split and these nets."""
        present = all(self.features_folder(net).is_dir() for net in self.recipe.nets)
        if self.record.extracted == self.extraction_key and present:
            return "done"
        return "stale" if self.record.extracted and present else "missing"

    def require_features(self) -> None:
        """Refuse to go on unless `extract-features` has finished."""
        self.require_nets()
        if (state := self.features_state) != "done":
            raise UserError(f"The features are {state}. {self._advice('extract-features')}")

    # Heads

    def head_path(self, head: str) -> Path:
        """The file of `head`."""
        return self.folder / "heads" / f"{head}.safetensors"

    def head_spec(self, head: str) -> HeadSpec:
        """The recipe's table of `head`. A kept fit, such as "model-f@cost=10", has its head's."""
        return self.recipe.heads[head.partition(KEPT)[0]]

    def head_record(self, head: str) -> HeadRecord:
        """The settings of `head` and the step that fits it, as `finetune` recorded them."""
        return self.record.heads[head.partition(KEPT)[0]]

    def head_key(self, head: str) -> str:
        """A hash of everything that shapes `head`."""
        record, stated = self.record, self.head_record(head)
        parents = [self.features_key(net) for net in self.head_spec(head).nets]
        rows = (record.fit_fingerprint, self.recipe.folds, record.request.seed)
        return digest(stated.settings, stated.shared_settings, parents, rows)

    def head_state(self, head: str) -> State:
        """Whether `head` is fitted as the record describes it."""
        return _state(self.head_path(head), "head", self.head_key(head))

    def head_info(self, head: str) -> Info:
        """The description in the file of `head`."""
        return head_from_version_1(read_info(self.head_path(head), "head", verified=True))

    def note_top1(self, head: str, top1: float) -> None:
        """Save the test accuracy `top1` of `head`, which `status` has no time to compute."""
        with suppress(OSError):  # a workspace that can only be read is still evaluated
            score = {"key": self._score_key(head), "top1": top1}
            save_json(self.head_path(head).with_suffix(".json"), "score", score)

    def noted_top1(self, head: str) -> float | None:
        """The saved test accuracy of `head`, unless the head or the test images have changed."""
        try:
            score = read_json(self.head_path(head).with_suffix(".json"), "score")
        except (FileNotFoundError, DamagedFile):
            return None
        return score.get("top1") if score.get("key") == self._score_key(head) else None

    def _score_key(self, head: str) -> str:
        return digest(self.record.fingerprint, read_info(self.head_path(head), "head"))

    def heads_of(self, verb: str) -> list[str]:
        """The heads that the command `verb` fits."""
        return [head for head in self.recipe.heads if self.head_record(head).step == verb]

    def fitted_heads(self) -> list[str]:
        """The heads that are up to date."""
        return [head for head in self.recipe.heads if self.head_state(head) == "done"]

    def kept_heads(self) -> list[str]:
        """The fits that `svm` has kept and that are up to date, such as "model-f@cost=10"."""
        patterns = (f"heads/{head}{KEPT}*.safetensors" for head in self.recipe.heads)
        files = (path for pattern in patterns for path in sorted(self.folder.glob(pattern)))
        return [path.stem for path in files if self.head_state(path.stem) == "done"]

    def default_head(self) -> str:
        """The recipe's candidate with the least held-out log loss; with none held out, the first.

        Until a candidate is fitted, the best or else the last of the other heads stands in.
        """
        fitted = self.fitted_heads()
        candidates = [head for head in self.recipe.candidates if head in fitted] or fitted[::-1]
        losses = {head: self.head_info(head)["held_out"].get("log_loss", 0) for head in candidates}
        return min(candidates, key=losses.__getitem__, default=self.recipe.candidates[0])

    def require_head(self, head: str | None) -> str:
        """Return the name of `head`, or of the default head. One that is not fitted is refused."""
        self.require_nets()
        name = head or self.default_head()
        if name not in self.recipe.heads and name not in self.kept_heads():
            known = ", ".join([*self.recipe.heads, *self.kept_heads()])
            raise UserError(f"Run {self.name} has no head {name}: {known}.")
        if (state := self.head_state(name)) != "done":
            self.require_features()
            raise UserError(f"Head {name} is {state}. {self._advice(self.head_record(name).step)}")
        return name


def _state(path: Path, kind: str, key: str) -> State:
    if not path.exists():
        return "missing"
    if read_info(path, kind).get("key") == key:
        return "done"
    read_info(path, kind, verified=True)  # damage to the key must not pass for an edit
    return "stale"
