"""The vectors that a run's SVM sees, as text files that LIBLINEAR and LIBSVM read."""

import hashlib
import shlex
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import dump_svmlight_file

from pipeline.experiments.dataset import current_split
from pipeline.experiments.results import Results
from pipeline.experiments.run import Run
from pipeline.heads.classifier import load_classifier
from pipeline.heads.svm.head import SVMHead
from pipeline.heads.table import FeatureTable
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import read_json, save_json
from pipeline.store.atomic import replacing, sweep

FILES = ("train.libsvm", "test.libsvm", "classes.txt")
RECORD = ".libsvm.json"  # hashes of the exported files; only those may be replaced


def svm_head(run: Run, head: str | None) -> str:
    """Choose the SVM to export: `head` if given, else the default head or the run's only SVM."""
    svms = run.heads_of("svm")
    if not svms:
        raise UserError(f"Run {run.name} has no SVM: add a head of kind svm to its recipe.")
    if head is None and run.default_head() not in svms and len(svms) == 1:
        head = svms[0]
    if run.head_record(head := run.require_head(head)).step != "svm":
        raise UserError(f"Head {head} is no SVM: give --head one of {', '.join(svms)}.")
    return head


def export_libsvm(run: Run, head: str, folder: Path) -> str:
    """Write the rows of the fitted SVM `head` of `run` into `folder`.

    A label is a line number in classes.txt, from 0. Validation rows are left out, as the SVM was
    not fitted on them. Returns the LIBLINEAR command that fits the same SVM.
    """
    earlier = _replaceable(folder)
    results = Results(run, current_split(run))
    svm = load_classifier(run.head_path(head)).head
    if not isinstance(svm, SVMHead):
        raise UserError(f"Head {head} is not built on SVMHead, so it has no vectors to write.")
    with ExitStack() as stack:
        train, test, classes = (stack.enter_context(replacing(folder / name)) for name in FILES)
        _write_rows(train, svm, results.table("train"))
        _write_rows(test, svm, results.table("test"))
        lines = "".join(f"{name}\n" for name in results.split.classes)
        classes.write_bytes(lines.encode(errors="surrogateescape"))
        # A kill may fall between the three renames, so the earlier files stay replaceable.
        digests = [*earlier, *map(_digest, (train, test, classes))]
        save_json(folder / RECORD, "output", {"digests": digests})
    options = _options(svm, run.head_info(head)["chosen"]["cost"], results.split.train.labels)
    return shlex.join(["train", *options, str(folder / FILES[0]), str(folder / "svm.model")])


def _replaceable(folder: Path) -> list[str]:
    """Hash the files that an export would replace. Any that no export wrote is refused."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file: --format libsvm needs a folder.")
    record = folder / RECORD
    own = read_json(record, "output")["digests"] if record.exists() else []
    found = []
    for path in (folder / name for name in FILES if (folder / name).exists()):
        if not own or (digest := _digest(path)) not in own:
            raise UserError(f"{path} was edited, or is not from an export: choose another folder.")
        found.append(digest)
    for name in FILES:
        sweep(folder, f".{name}.*.tmp")
    return found


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@torch.no_grad()
def _write_rows(path: Path, svm: SVMHead, table: FeatureTable) -> None:
    with path.open("wb") as file, progress("Writing", len(table), "row") as bar:
        for rows in table.chunks():
            vectors = svm.vectors(table.read(svm.inputs, rows)).numpy()
            dump_svmlight_file(vectors, table.labels[rows], file, zero_based=False)
            bar.update(len(rows))


def _options(svm: SVMHead, cost: float, labels: np.ndarray) -> list[str]:
    options = ["-s", "1", "-c", f"{cost:.12g}", "-B", f"{svm.settings.bias:.12g}"]
    options += ["-e", "0.001"]  # its default of 0.1 stops short enough to change a close answer
    classes, sizes = np.unique(labels, return_counts=True)
    for label, weight in zip(classes, sizes.mean() / sizes, strict=True):
        if svm.settings.balanced and weight != 1:
            options += [f"-w{label}", f"{weight:.6g}"]
    return options
