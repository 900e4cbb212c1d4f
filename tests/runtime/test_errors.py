import pickle
from pathlib import Path

import pytest

from pipeline.downloads.base import DownloadError
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import DamagedFile
from pipeline.tagging.output import NotOurs


@pytest.mark.parametrize(
    "error",
    [
        UserError("Give a folder."),
        DamagedFile(Path("a.h5"), "split"),
        DownloadError("no answer", unreachable=True).with_advice("Or wait."),
        NotOurs(Path("a.csv")),
    ],
)
def test_an_error_reaches_another_process_unchanged(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
