"""A metadata edit leaves an image the same; whatever changes its pixels makes a new one."""

import io
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from data_fixtures import dng_bytes, encoded, write
from PIL import Image, ImageCms

from pipeline.datasets import assembly
from pipeline.datasets.duplicates import count_trained_on, train_hashes
from pipeline.datasets.readers.listing import Listing
from pipeline.datasets.sources import load_split
from pipeline.experiments.dataset import stored_split
from pipeline.images import identity
from pipeline.images.decode import open_image
from pipeline.images.identity import hashes_of
from pipeline.runtime import locations
from pipeline.store.hashes import Hashes, as_image_hashes, sha256

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 96, 3), np.uint8))


def write_each_format(folder, image):
    codecs, heif = pytest.importorskip("imagecodecs"), pytest.importorskip("pillow_heif")
    names = {"jpg": "JPEG", "tif": "TIFF", "jp2": "JPEG2000"}
    suffixes = ("jpg", "png", "webp", "tif", "avif", "gif", "jp2")
    files = {f"a.{s}": encoded(image, names.get(s, s.upper())) for s in suffixes}
    heif.from_pillow(image).save(heic := io.BytesIO(), thumbnails=[32])
    files |= {
        "profile.jpg": encoded(image, "JPEG", icc_profile=PROFILE, dpi=(72, 72), progressive=True),
        "two.mpo": encoded(image, "MPO", save_all=True, append_images=[image]),
        "lzw.tif": encoded(image, "TIFF", compression="tiff_lzw"),
        "a.heic": heic.getvalue(),
        "a.jxl": codecs.jpegxl_encode(np.asarray(image), effort=1),
        "repacked.jxl": codecs.jpegxl_encode_jpeg(files["a.jpg"]),
        "a.dng": dng_bytes(image),
    }
    return [write(folder / name, bytes(data)) for name, data in files.items()]


def exiftool(files, *edits):
    subprocess.run(
        ["exiftool", "-q", "-q", "-m", "-overwrite_original", *edits, *files], check=True
    )


def hashes(files):
    return {file.name: hashes_of(file.read_bytes()) for file in files}


@needs_exiftool
def test_in_each_format_the_hash_changes_only_with_the_decoded_image(tmp_path):
    files = write_each_format(tmp_path, noise(0))
    first, pixels = hashes(files), {file.name: open_image(file) for file in files}
    other = hashes(write_each_format(tmp_path / "other", noise(1)))
    assert not {each.image for each in first.values()} & {each.image for each in other.values()}

    exiftool(files, "-Keywords+=x", "-Subject+=x", "-Rating=4", "-Artist=A", "-Comment=c")
    for name, now in hashes(files).items():
        assert now.image == first[name].image and now.file != first[name].file, name
        assert np.allclose(
            open_image(tmp_path / name), pixels[name], atol=40 * ("repacked" in name)
        )

    for edit in ("-XMP:Orientation#=3", "-EXIF:Orientation#=6"):
        exiftool(files, edit)
        for name, now in hashes(files).items():
            if "repacked" not in name and "dng" not in name:  # these may get a needless new hash
                is_same = np.array_equal(open_image(tmp_path / name), pixels[name])
                assert (now.image == first[name].image) == is_same, (name, edit)
    assert hashes(files)["a.dng"].image != first["a.dng"].image


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_another_colour_profile_makes_a_new_image(image_format):
    profiles = [{}, {"icc_profile": PROFILE}, {"icc_profile": PROFILE.replace(b"lcms", b"test")}]
    assert len({hashes_of(encoded(noise(0), image_format, **p)).image for p in profiles}) == 3


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "BMP"])
def test_a_file_without_metadata_keeps_its_file_hash(image_format):
    data = encoded(noise(0), image_format)
    assert hashes_of(data) == (sha256([data]),) * 2


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_cut_file_is_never_taken_for_the_whole(tmp_path):
    for file in write_each_format(tmp_path, noise(0)):
        data = file.read_bytes()
        for length in (0, 3, 9, 30, 200, len(data) // 3):
            assert hashes_of(data[:length]).image != hashes_of(data).image, file.name


def test_features_of_a_file_that_was_misread_are_out_of_reach():
    deep = np.asarray(noise(0)).astype(np.uint16)
    data = pytest.importorskip("imagecodecs").jpegxl_encode(deep, bitspersample=10, effort=1)
    assert sha256([data]) not in hashes_of(bytes(data))


def comment_on(folder, text):
    for file in Path(folder).rglob("*.jpg"):
        data = file.read_bytes()
        file.write_bytes(data[:2] + b"\xff\xfe" + (2 + len(text)).to_bytes(2) + text + data[2:])


def test_an_edit_changes_no_split_and_no_witness_on_any_machine(project):
    comment_on("photos", b"camera")
    before = load_split("photos/train")
    info = {"witnesses": train_hashes(before.train)}
    comment_on("photos", b"keyword")
    shutil.rmtree(locations.cache())
    after = load_split("photos/train")
    assert after.test.paths == before.test.paths and after.fingerprint() == before.fingerprint()
    assert count_trained_on(info, after.all_rows.hashes) == len(before.train)


def test_lost_aliases_are_recorded_again(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.store.hashes.SETTLING_NS", 0)
    file = write(tmp_path / "a.jpg", encoded(noise(0), "JPEG", comment="camera"))
    identity.image_hashes([file])
    (locations.cache() / "aliases.sqlite").unlink()
    image_hash, file_hash = np.array(identity.hash_images([file])[0], "S32")
    assert as_image_hashes(np.array([file_hash])) == [image_hash] != [file_hash]


def test_a_benchmark_is_named_by_its_file_hashes(project):
    comment_on("photos", b"camera")
    entries = [(str(file), file.parent.name) for file in Path("photos/train").glob("*/*.jpg")]
    split = assembly.benchmark_split(Listing(Path(), {"train": entries}, ""), "b", 1, None)
    expected = [sha256([Path(path).read_bytes()]) for path, _ in entries]
    assert split.train.hashes.astype(str).tolist() == expected


def test_what_was_stored_by_file_hash_outlasts_edits(project, monkeypatch):
    run = ("run", "--dataset", "photos/train", "--recipe", "tiny-frozen.toml")
    comment_on("photos", b"camera")
    twin = shutil.copy("photos/train/beach/00.jpg", "photos/train/beach/twin.jpg")
    Path(twin).write_bytes(Path(twin).read_bytes().replace(b"camera", b"Camera", 1))
    with monkeypatch.context() as patch:  # as version 0.2 did
        patch.setattr(identity, "hashes_of", lambda data: Hashes(*[sha256([data])] * 2))
        project.ok(*run)
        project.ok("export", "model.safetensors")
        project.ok("extract-features", "photos")
    (locations.cache() / "images.sqlite").unlink(missing_ok=True)
    figures, n_train = project.evaluate(), len(stored_split(project.run).all_rows)
    for keyword in (b"one", b"two"):
        outcome = project.ok("extract-features", "photos")
        assert " 0 newly computed" in outcome.stdout + outcome.stderr
        comment_on("photos", keyword)
        project.ok("store", "prune", "photos")
        assert project.evaluate() == figures and "Fitting" not in project.ok(*run).stderr
    seen = project.evaluate("--model", "model.safetensors", "--dataset", "photos/train")
    assert seen["n_test_also_in_train"] == n_train


def test_a_tiff_whose_profile_tag_has_the_wrong_type_is_hashed_as_one_with_none():
    image = Image.effect_noise((16, 16), 50).convert("RGB")
    sound = encoded(image, "TIFF", icc_profile=b"no profile")
    as_text = sound.replace(b"\x73\x87\x07\x00", b"\x73\x87\x02\x00")
    assert as_text != sound
    assert hashes_of(as_text).image == hashes_of(encoded(image, "TIFF")).image
