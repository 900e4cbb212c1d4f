"""The scikit-learn estimators, on tiny nets."""

import hashlib
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from joblib import parallel_config
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator
from support import TINTS, draw_picture

import pipeline
from pipeline.encoding import extraction
from pipeline.encoding.engine import Engine
from pipeline.estimators import FeatureExtractor, LinearSVM
from pipeline.heads.svm import fit_one_vs_rest
from pipeline.nets import weights
from pipeline.store.artefacts import digest, read_tensors

VIEWS = {"resize": 32, "crop": 32}


def blobs(classes, rows=60, dim=7):
    random = np.random.default_rng(0)
    y = np.minimum(random.integers(classes + 1, size=rows), classes - 1)  # the last is the largest
    return random.normal(size=(classes, dim))[y] + 1.5 * random.normal(size=(rows, dim)), y


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("options", [{}, {"scaling": "unit", "balanced": True}])
def test_the_svm_passes_scikit_learns_checks(options):
    assert len(check_estimator(LinearSVM(**options))) > 40


@pytest.mark.parametrize(("classes", "solver"), [(2, "gram"), (4, "gram"), (4, "liblinear")])
def test_the_svm_has_the_solution_of_linear_svc(classes, solver):
    x, y = blobs(classes)
    names = np.array(list("dcba"))[y]
    ours = LinearSVM(C=0.3, solver=solver, bias=2).fit(x, names)
    theirs = LinearSVC(C=0.3, intercept_scaling=2, tol=1e-8).fit(x, names)
    tolerance = 1e-3 if solver == "gram" else 0.1
    np.testing.assert_array_equal(ours.classes_, theirs.classes_)
    np.testing.assert_allclose(ours.decision_function(x), theirs.decision_function(x), 0, tolerance)


@pytest.mark.parametrize("scaling", ["unit", "root"])
def test_scaling_treats_each_block_apart(scaling):
    x, y = blobs(3)
    scaled = np.hstack([b / np.linalg.norm(b, axis=1)[:, None] for b in (x[:, :2], x[:, 2:])])
    if scaling == "root":
        scaled = np.sign(scaled) * np.sqrt(np.abs(scaled))
    ours = LinearSVM(scaling=scaling, widths=[2, 5]).fit(x, y).decision_function(x)
    np.testing.assert_allclose(ours, LinearSVM().fit(scaled, y).decision_function(scaled), 0, 1e-4)


def test_two_balanced_classes_get_the_answers_of_both_their_svms():
    """Unlike unbalanced ones, the two SVMs are not each other's negatives."""
    x, y = blobs(2)
    planes = fit_one_vs_rest(x, y, 2, cost=1, bias=1, solver="gram", balanced=True)
    first, second = (x @ planes.weight.T + planes.intercept).T
    svm = LinearSVM(balanced=True).fit(x, y)
    np.testing.assert_allclose(svm.decision_function(x), (second - first) / 2, atol=1e-5)
    np.testing.assert_array_equal(svm.predict(x), second > first)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"C": 0}, "positive"),
        ({"C": "1"}, "must be numbers"),
        ({"solver": "lbfgs"}, "liblinear or gram"),
        ({"scaling": "l2"}, '"unit" or "root"'),
        ({"scaling": "unit", "widths": [2, 2]}, "add up to the 7"),
    ],
)
def test_a_bad_svm_parameter_is_both_kinds_of_error(options, cause):
    with pytest.raises(ValueError, match=cause) as error:
        LinearSVM(**options).fit(*blobs(3))
    assert isinstance(error.value, pipeline.UserError)


@pytest.fixture
def seen(monkeypatch):
    """The images that nets have been given, from an empty cache on, but for `fit`'s blank one."""
    FeatureExtractor.clear_cache()
    images, call = [], Engine.__call__

    def recording(engine, batch):
        images.extend(image.tobytes() for image in batch if image.any())
        return call(engine, batch)

    monkeypatch.setattr(Engine, "__call__", recording)
    return images


def photos(part="train"):
    paths = sorted(Path("photos", part).rglob("*.jpg"))
    return paths, [path.parent.name for path in paths]


def extractor(**options):
    options = {"weights": "object.safetensors", "views": VIEWS, "float32": True} | options
    return FeatureExtractor("test_efficientnet", **options)


def test_features_are_timms_for_every_kind_of_input(project, seen):
    paths = photos()[0][::9]
    images = [Image.open(path).convert("RGB") for path in paths]
    net = timm.create_model("test_efficientnet", num_classes=20).eval()
    net.load_state_dict(load_file("object.safetensors"))
    pixels = np.stack([image.resize((32, 32), Image.Resampling.BICUBIC) for image in images])
    mean, std = (torch.tensor(net.pretrained_cfg[key]) for key in ("mean", "std"))
    with torch.no_grad():
        last = net.forward_features(((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2))
        expected = torch.cat([net.forward_head(last), last.mean((2, 3))], dim=1)
    fitted = extractor(outputs=["logits", "feature"]).fit()
    names = np.array(list(map(str, paths)))
    in_memory = images, [path.read_bytes() for path in paths], pixels
    for given in (paths, names, names[:, None], iter(paths), *in_memory):
        found = fitted.transform(given)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert list(fitted.get_feature_names_out()[19:21]) == ["logits_19", "feature_0"]
    table = make_column_transformer((fitted, [1])).fit_transform(np.c_[names[::-1], names])
    np.testing.assert_allclose(table, expected, atol=1e-4)


def test_a_runs_extractor_and_svm_give_the_runs_own_margins(finished, seen, monkeypatch):
    run = finished("tiny-frozen").run
    train, test = (pipeline.load_features(part) for part in ("train", "test"))
    features = FeatureExtractor.from_run(net="vit", outputs=["feature", "patches"]).fit()
    cost = run.head_info("vit")["chosen"]["cost"]
    svm = LinearSVM(C=cost, scaling="unit", widths=list(features.widths_.values()))
    monkeypatch.chdir("photos/test")  # the paths hold wherever the program stands
    model = make_pipeline(features, svm).fit(train.paths, train.labels)
    stored = np.hstack([test.arrays[name].mean(1) for name in ("vit.feature", "vit.patches")])
    np.testing.assert_allclose(features.transform(test.paths), stored, atol=1e-4)
    head = read_tensors(run.head_path("vit"), "head")[0]
    np.testing.assert_allclose(model[-1].coef_, head["head.margins.weight"], atol=1e-2)


def test_a_fine_tuned_nets_default_is_its_three_stages_averaged_over_views(finished, seen):
    finished("tiny-stages")
    test = pipeline.load_features("test")
    stored = np.hstack([test.arrays[f"scene.feature{stage}"][:3].mean(1) for stage in (1, 2, 3)])
    found = FeatureExtractor.from_run().fit_transform(test.paths[:3])
    np.testing.assert_allclose(found, stored, atol=1e-4)


def test_with_only_a_name_it_takes_the_published_weights(project, seen, monkeypatch):
    asked = []
    monkeypatch.setattr(
        weights, "model_file", lambda name, _: asked.append(name) or Path("object.safetensors")
    )
    paths, labels = (column[::4] for column in photos())
    model = make_pipeline(FeatureExtractor("test_efficientnet.r160_in1k"), LinearSVM(C=1))
    assert model.fit(paths, labels).score(paths, labels) == 1
    assert set(asked) == {"timm/test_efficientnet.r160_in1k"} and len(seen[0]) == 224 * 224 * 3


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_a_search_runs_the_net_once_an_image_and_writes_no_features(project, seen, n_jobs):
    paths, labels = photos()
    paths, labels = [*paths, shutil.copy(paths[0], "copy.jpg")], [*labels, labels[0]]
    files = set(project.folder.rglob("*"))
    grid = {"featureextractor__outputs": ["feature1", "feature"], "linearsvm__C": [1, 10]}
    search = GridSearchCV(make_pipeline(extractor(), LinearSVM(scaling="unit")), grid, cv=3)
    with parallel_config("threading", n_jobs=n_jobs):
        search.fit(paths, labels)
    assert len(seen) == len(set(seen)) == 48
    assert search.score(*photos("test")) > 0.9
    written = {file.name for file in set(project.folder.rglob("*")) - files}
    assert written <= {"cache", "hashes.sqlite", "images.sqlite", "nets.sqlite"}


def test_a_pickle_is_small_and_works_with_an_empty_cache_but_not_with_other_weights(project, seen):
    model, (test, _) = make_pipeline(extractor(), LinearSVM()).fit(*photos()), photos("test")
    expected, pickled = model.decision_function(test), pickle.dumps(model)
    assert len(pickle.dumps(model[0])) < 1000
    FeatureExtractor.clear_cache()
    np.testing.assert_allclose(pickle.loads(pickled).decision_function(test), expected, atol=1e-4)
    assert len(seen) == 48 + 2 * 18
    with pytest.raises(NotFittedError):
        clone(model[0]).transform(test)
    released = digest([hashlib.sha256(Path("object.safetensors").read_bytes()).hexdigest()])
    model[0].weights_hash_ = released  # as in a pickle of version 0.2
    np.testing.assert_allclose(model.decision_function(test), expected, atol=1e-4)
    state = {name: value * 2 for name, value in load_file("object.safetensors").items()}
    save_file(state, "object.safetensors")
    with pytest.raises(pipeline.UserError, match="have changed since"):
        pickle.loads(pickled).predict(test)


@pytest.mark.parametrize("settling", [0, 10**12])
def test_another_image_view_or_net_is_never_served_from_the_cache(
    project, seen, monkeypatch, settling
):
    monkeypatch.setattr("pipeline.store.hashes.SETTLING_NS", settling)
    path = draw_picture(Path("a.png"), TINTS["beach"], 0)
    found = [extractor().fit_transform([path])]
    draw_picture(path, TINTS["forest"], 1)
    others = {}, {"views": VIEWS | {"fit": "centre"}}, {"weights": "scratch"}
    found += [extractor(**options).fit_transform([path]) for options in others]
    assert len(seen) == len({features.tobytes() for features in found}) == 4


def test_a_file_that_changes_while_it_is_read_is_not_cached(project, seen, monkeypatch):
    path, read = draw_picture(Path("a.png"), TINTS["beach"], 0), extraction.decode_for
    fitted = extractor().fit()
    monkeypatch.setattr(
        extraction, "decode_for", lambda file, *rest: read(draw_picture(file, (9, 9, 9), 1), *rest)
    )
    with pytest.raises(pipeline.UserError, match=r"a\.png: it changed during"):
        fitted.transform([path])


def test_the_memory_folder_of_version_2_needs_no_new_pass(tmp_path, seen, monkeypatch):
    """The sample is `memory` after the released code's `fit_transform` of these two images."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures/memory-2", tmp_path / "a"))
    images = ["image.ppm", np.full((9, 9, 3), 99, np.uint8)]
    fitted = extractor(weights="scratch", views=VIEWS | {"count": 2}, memory="memory").fit()
    np.testing.assert_array_equal(fitted.transform(images), np.load("features.npy"))
    assert not seen


def test_a_runs_extractor_takes_the_features_that_the_run_stored(project, seen):
    project.ok("run", "--dataset", "photos", "--recipe", "tiny-frozen.toml")
    before = len(seen)
    assert len(FeatureExtractor.from_run().fit_transform(photos()[0])) == 48
    assert len(seen) == before


def test_workers_that_share_a_folder_share_out_the_work(project, seen, monkeypatch):
    """Threads stand in for processes: the folder's locks are files, and know no difference."""
    paths, fitted = photos()[0], extractor(memory="kept").fit()
    meeting, call, workers = threading.Barrier(2, timeout=60), Engine.__call__, []

    def both_at_once(engine, batch):
        workers.append(None)
        if len(workers) <= 2:
            meeting.wait()
        return call(engine, batch)

    monkeypatch.setattr(Engine, "__call__", both_at_once)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(fitted.transform, [paths, paths[::-1]])
    np.testing.assert_array_equal(first, second[::-1])
    assert len(seen) == 48
    FeatureExtractor.clear_cache()
    np.testing.assert_array_equal(fitted.transform(paths), first)
    assert len(seen) == 48
    for file in Path("kept").rglob("*.h5"):
        file.write_bytes(file.read_bytes()[:-8])
    np.testing.assert_allclose(fitted.transform(paths), first, atol=1e-5)
    assert len(seen) == 96


@pytest.mark.parametrize(
    ("options", "images", "cause"),
    [
        ({"outputs": "fc7"}, [], "feature, feature1, feature2, logits; got 'fc7'"),
        ({"views": {"crop": 300}}, [], "views: .*crop must not exceed"),
        ({"views": {"side": 32}}, [], "views.side"),
        ({"weights": "absent.pth"}, [], "No weights absent.pth"),
        ({}, "photo.jpg", "as a list"),
        ({}, np.zeros((4, 2)), "one column"),
        ({}, ["absent.jpg"], "absent.jpg: no such file"),
        ({}, ["photos"], "a folder"),
        ({}, ["tiny-frozen.toml"], "not an image"),
    ],
)
def test_an_extractors_mistakes_are_one_line(project, options, images, cause):
    with pytest.raises(pipeline.UserError, match=cause) as error:
        extractor(**options).fit_transform(images)
    assert "\n" not in str(error.value)
