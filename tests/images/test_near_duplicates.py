import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from data_fixtures import encoded, write
from PIL import Image, ImageDraw
from support import TINTS, draw_picture

from pipeline.datasets import assembly, duplicates, sources
from pipeline.datasets.duplicates import duplicate_groups, shared_with_test
from pipeline.datasets.sources import load_split
from pipeline.datasets.splitting import fold_numbers, hold_out
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.reproduce.runs import find_finished
from pipeline.images import near_duplicates, signatures
from pipeline.images.decode import open_image
from pipeline.images.near_duplicates import connected_groups, near_duplicate_pairs
from pipeline.images.signatures import SIGNATURE_BYTES, SIGNATURE_SIZE, signature
from pipeline.store.hashes import content_hash

RUN = ("run", "--dataset", "copies", "--recipe", "tiny-frozen.toml")


def photo(seed, side=128):
    """Detail at every scale over one shared layout, as in photos of like scenes."""
    rng = np.random.default_rng(seed)
    pixels = np.linspace((90, 130, 200), (120, 110, 60), side)[:, None].repeat(side, axis=1)
    for cells in (4, 8, 16, 32):
        noise = Image.fromarray(rng.normal(0, 14, (cells, cells)).astype("f4"))
        pixels += np.asarray(noise.resize((side, side), Image.Resampling.BICUBIC))[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype("u1"))


def with_a_resized_copy(image):
    return [image, image.resize((image.width * 3 // 5, image.height * 3 // 5))]


def burst(image):
    corners = [(0, 0), (4, 0), (0, 4), (4, 4), (2, 2)]
    return [image.crop((x, y, x + 124, y + 124)) for x, y in corners]


def write_copies(root, copies_of, count):
    """Files `CLASS/PICTURE-COPY.jpg`, in two classes."""
    for number in range(count):
        for index, copy in enumerate(copies_of(photo(number))):
            write(root / "ab"[number % 2] / f"{number}-{index}.jpg", encoded(copy, "JPEG"))
    return root


def pictures(paths):
    return [Path(path).name.partition("-")[0] for path in paths]


def separated(split):
    """The pictures with copies in more than one of test, validation and three folds."""
    places = [*fold_numbers(split.train, 3), *["val"] * len(split.val), *["test"] * len(split.test)]
    first = {}
    rows = zip(pictures(split.all_rows.paths), places, strict=True)
    return {picture for picture, place in rows if first.setdefault(picture, place) != place}


def groups_of(images):
    signatures = np.array([np.frombuffer(signature(image), "u1") for image in images])
    return connected_groups(len(signatures), near_duplicate_pairs(signatures)).tolist()


def saved(image, quality=75):
    return Image.open(io.BytesIO(encoded(image, "JPEG", quality=quality)))


@pytest.mark.parametrize(("copies_of", "size"), [(with_a_resized_copy, 2), (burst, 5)])
def test_copies_stay_on_one_side_of_every_split_and_fold(tmp_path, copies_of, size):
    root = write_copies(tmp_path / "data", copies_of, 50)
    for number in (1, 2, 3):
        split = hold_out(load_split(str(root), number=number), 0.1)
        assert separated(split) == set()
        assert len(split.test) == 10 * size and len(split.val) >= 2 * size
    assert [len(group) for group in duplicate_groups(split)] == [size] * 50
    assert duplicate_groups(split, identical_only=True) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda image: saved(image, quality=20),
        lambda image: image.resize((300, 170)),
        lambda image: image.resize((50, 50), Image.Resampling.BOX),
        lambda image: image.crop((8, 8, 128, 128)),
        lambda image: image.point(lambda value: 0.9 * value + 20),
    ],
    ids=["compressed", "stretched", "small", "cropped", "brighter"],
)
def test_a_changed_copy_joins_its_original_and_no_other(change):
    originals = [photo(seed) for seed in range(20)]
    assert groups_of([*originals, *map(change, originals)]) == [*range(20)] * 2


def test_flat_pictures_pages_and_small_drawings_stay_apart(tmp_path):
    rng = np.random.default_rng(0)
    sky = np.linspace((70, 120, 200), (150, 180, 230), 64)[:, None]
    flat = [rng.normal(mean, 2, (64, 64, 3)) for mean in (4, sky) for _ in range(30)]
    images = [saved(Image.fromarray(pixels.clip(0, 255).astype("u1"))) for pixels in flat]
    images += [Image.new("RGB", (64, 64), (grey,) * 3) for grey in (0, 0, 1, 128, 255, 255)]
    for _ in range(10):
        images.append(Image.new("RGB", (210, 297), "white"))
        for y in range(20, 270, 14):
            line = "".join(rng.choice(list("etaoinshrdlu  "), 34))
            ImageDraw.Draw(images[-1]).text((20, y), line, fill="black")
    for seed in range(100):
        images.append(open_image(draw_picture(tmp_path / "a.jpg", TINTS["beach"], seed)))
    assert groups_of(images) == list(range(len(images)))


def test_a_large_group_comes_together_across_the_leaves_of_the_trees(monkeypatch):
    monkeypatch.setattr(near_duplicates, "LEAF_SIZE", 64)
    frames = [saved(frame, quality) for frame in burst(photo(0)) for quality in range(60, 90)]
    others = [copy for seed in range(1, 41) for copy in with_a_resized_copy(photo(seed))]
    order = np.random.default_rng(0).permutation(230)
    images = [*frames, *others]
    groups = np.array(groups_of([images[row] for row in order]))[np.argsort(order)]
    assert len(set(groups[:150])) == 1 and len(set(groups)) == 41
    assert groups[150::2].tolist() == groups[151::2].tolist()


def test_the_comparisons_grow_with_the_pictures_and_not_with_their_pairs(monkeypatch):
    compared = []

    def reject(first, second):
        compared.append(len(first))
        return np.zeros(len(first), bool)

    monkeypatch.setattr(near_duplicates, "are_near_duplicates", reject)
    monkeypatch.setattr(near_duplicates, "LEAF_SIZE", 128)
    rng = np.random.default_rng(0)
    alike = rng.integers(0, 200, SIGNATURE_BYTES) + rng.integers(0, 50, (3000, SIGNATURE_BYTES))
    assert len(near_duplicate_pairs(alike.astype("u1"))) == 0
    assert 3000 < sum(compared) < 8 * 3000


def test_groups_depend_on_content_alone(tmp_path):
    root = write_copies(tmp_path / "data", with_a_resized_copy, 12)
    before = load_split(str(root))
    for number, file in enumerate(sorted(root.glob("*/*.jpg"))):
        file.rename(file.with_name(f"{99 - number}.jpg"))
    after = load_split(str(root))
    for old, new in ((before.train, after.train), (before.test, after.test)):
        assert dict(np.c_[old.hashes, old.groups]) == dict(np.c_[new.hashes, new.groups])


def test_a_raw_file_and_the_jpeg_beside_it_are_one_picture(tmp_path, monkeypatch):
    names = ["a/1.CR2", "a/1.JPG", "a/2.jpg", "a/2.png", "b/1.jpg", "b/3.dng", "b/3.nef"]
    for seed, name in enumerate(names):
        write(tmp_path / name, encoded(photo(seed), "PNG"))
    table = write(tmp_path / "data.csv", "path,label\n" + "".join(f"{n},{n[0]}\n" for n in names))
    monkeypatch.setattr(signatures, "open_image", lambda file, at_least: Image.open(file))
    groups = [[path for _, path, _ in group] for group in duplicate_groups(load_split(str(table)))]
    assert sorted(groups) == [["a/1.CR2", "a/1.JPG"], ["b/3.dng", "b/3.nef"]]


def test_a_remembered_signature_saves_the_decoding(tmp_path, monkeypatch):
    root = write_copies(tmp_path / "data", with_a_resized_copy, 4)
    images = {content_hash(file): open_image(file, SIGNATURE_SIZE) for file in root.glob("*/*")}
    signatures.remember_signatures({key: signature(image) for key, image in images.items()})
    monkeypatch.delattr(signatures, "open_image")
    assert len(duplicate_groups(load_split(str(root)))) == 4


def test_past_the_limit_no_signature_is_computed_and_a_note_says_so(tmp_path, monkeypatch):
    root = write_copies(tmp_path / "data", with_a_resized_copy, 4)
    with monkeypatch.context() as patch:
        patch.setattr(assembly, "MAX_SEARCHED", 7)
        patch.setattr(duplicates, "MAX_SEARCHED", 7)
        patch.delattr(signatures, "signature")
        split = load_split(str(root))
    assert not split.has_near_groups and "more than 7 images" in split.notes[-1]
    assert len(duplicate_groups(load_split(str(root)))) == 4


def test_a_given_split_is_reported_and_not_changed(project):
    root = write_copies(project.folder / "copies/train", with_a_resized_copy, 12)
    write(root.parent / "test/a/0-2.jpg", encoded(photo(0).resize((99, 99)), "JPEG"))
    write(root.parent / "test/a/new-0.jpg", encoded(photo(99), "JPEG"))
    write(root / "notes.txt", "")
    log = project.ok(*RUN).stderr
    assert "1 test image(s) are near-duplicates of a training image, such as train/a/0-0.jpg" in log
    assert "Classes: a (14), b (12)." in log and "No test image for b, so" in log
    split = stored_split(project.run)
    assert shared_with_test(split) == [("train/a/0-0.jpg", "test/a/0-2.jpg")]
    assert separated(split) == {"0"}
    assert project.evaluate()["n_test_also_in_train"] == 1


def test_later_steps_do_not_search_again_and_allow_renaming(project, monkeypatch):
    root = write_copies(project.folder / "copies", with_a_resized_copy, 12)
    project.ok(*RUN)
    figures = project.evaluate()
    assert separated(stored_split(project.run)) == set()
    (root / "a/0-0.jpg").rename(root / "a/renamed.jpg")
    shutil.rmtree(project.folder / "cache")
    with monkeypatch.context() as patch:
        patch.delattr(duplicates, "near_duplicate_pairs")
        patch.delattr(signatures, "open_image")
        assert project.evaluate() == figures
        assert "Fitting" not in project.ok(*RUN).stderr
    (root / "a/renamed.jpg").rename(root / "b/renamed.jpg")
    assert "The dataset has changed" in project.fails("evaluate")


def test_a_run_from_before_the_search_keeps_its_split(project, monkeypatch):
    root = write_copies(project.folder / "copies", with_a_resized_copy, 12)
    with monkeypatch.context() as patch:  # which stores what version 0.1 did
        for module in (assembly, sources):
            patch.setattr(module, "with_groups", lambda split, known: split)
        project.ok(*RUN)
        figures, leaked = project.evaluate(), separated(stored_split(project.run))
    assert shared_with_test(load_split(str(root))) == []
    old = stored_split(project.run)
    assert set(pictures(old.test.paths)) & set(pictures(old.train.paths))

    assert project.evaluate() == figures
    assert "stale" not in project.ok("status").stdout
    assert len(project.predict(root / "a")) == 12
    request = project.run.record.request
    assert find_finished(request, ["both"]).name == project.run.name
    log = project.ok(*RUN).stderr
    assert "Fitting" not in log and "--force splits anew" in log
    assert separated(stored_split(project.run)) == leaked

    log = project.ok(*RUN, "--force").stderr
    assert "Fitting" in log and "splits anew" not in log
    assert separated(stored_split(project.run)) == set()


def test_weights_that_do_not_fit_are_refused_before_anything_is_written(finished):
    project = finished("tiny-frozen")
    run = project.run
    before = {path: path.read_bytes() for path in (run.record_path, run.split_path)}
    wrong = ("--set", "nets.vit.weights=object.safetensors")
    for name in (run.name, "new"):
        refusal = project.fails("run", "--dataset", "photos", *RUN[3:], *wrong, "--name", name)
        assert "object.safetensors" in refusal
    assert {path: path.read_bytes() for path in before} == before
    assert not list((run.folder.parent / "new").glob("[!.]*"))
