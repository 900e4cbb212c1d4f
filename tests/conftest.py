import os
import shutil
from pathlib import Path

import pytest
from support import Project, draw_dataset, write_object_weights

from pipeline.cli import ENVIRONMENT

os.environ.update(ENVIRONMENT | os.environ.copy())  # as the command does, before any heavy import
SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """No test reads or writes the user's cache or workspace."""
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIPELINE_WORKSPACE", str(tmp_path / "workspace"))


@pytest.fixture(autouse=True)
def shared_prepared_nets(tmp_path_factory, monkeypatch):
    """Nets run in int8 as they do for users. Preparing one takes seconds, so tests share them."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "int8"
    monkeypatch.setattr("pipeline.encoding.int8.engine.prepared_nets", lambda: folder)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the third-party reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    draw_dataset(folder / "photos")
    shutil.copytree(Path(__file__).parent / "recipes", folder, dirs_exist_ok=True)
    write_object_weights(folder / "object.safetensors")
    return folder


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    """A working folder with `photos/` and the tiny recipes, and no run yet."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture(scope="session")
def finished_runs(template, tmp_path_factory):
    folders = {}

    def folder_of(recipe):
        if recipe not in folders:
            folder = shutil.copytree(template, tmp_path_factory.mktemp(recipe), dirs_exist_ok=True)
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)
                patch.setenv("PIPELINE_WORKSPACE", str(folder / "workspace"))
                patch.setenv("PIPELINE_CACHE", str(tmp_path_factory.mktemp("cache")))
                Project(folder).ok("run", "--dataset", "photos", "--recipe", f"{recipe}.toml")
            # Once it has gone from where it was made, a copy finds the images beside itself.
            folders[recipe] = folder.rename(folder.with_name(f"{folder.name}-moved"))
        return folders[recipe]

    return folder_of


@pytest.fixture
def finished(finished_runs, tmp_path, monkeypatch):
    """finished("tiny-stages") is a private copy of a project with a finished run."""

    def copy(recipe):
        shutil.copytree(finished_runs(recipe), tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        return Project(tmp_path)

    return copy
