import io
import json
import os
import pickle
import runpy
import struct
import subprocess
import sys

import numpy as np
import pytest
from data_fixtures import dng_bytes, encoded, write
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from pipeline.config.schema import Views
from pipeline.datasets.sources import load_split
from pipeline.images import decode, formats
from pipeline.images.decode import UnreadableImage, open_image
from pipeline.images.transforms import read_resized
from pipeline.images.walk import iter_images


def noise():
    return np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image, "JPEG", exif=exif)


def jpeg_claiming(width, height):
    data = bytearray(encoded(Image.new("L", (16, 16)), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    return bytes(data)


def test_every_variant(shared, tmp_path):
    open_image(load_split("sample").root / "train/city/city_00.jpg").save(tmp_path / "photo.png")
    folder = tmp_path / "variants"
    script = shared / "images/make_variants.py"
    subprocess.run([sys.executable, script, tmp_path / "photo.png", folder], check=True)
    cases = json.loads((folder / "expected.json").read_text())
    wanted = {name for name, case in cases.items() if case["expect"] != "ignore"}
    assert {path.name for path in iter_images(folder)} == wanted
    for name, case in cases.items():
        if case["expect"] != "load":
            with pytest.raises(UnreadableImage):
                open_image(folder / name)
            continue
        image = open_image(folder / name)
        assert (image.mode, list(image.size)) == ("RGB", case["size"]), name
        assert np.array_equal(open_image(image), image), name
        if "looks_like" in case:
            with Image.open(folder / case["looks_like"]) as like:
                difference = np.asarray(image, float) - np.asarray(like.convert("RGB"))
            assert np.abs(difference).mean() <= case["tolerance"], name


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    deep = Image.fromarray(np.full((2, 2), 100 * 257, np.uint16))
    assert open_image(deep).getpixel((0, 0)) == (100, 100, 100)
    assert open_image(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)


def test_a_draft_is_upright_and_large_enough(tmp_path):
    file = write(tmp_path / "a.jpg", turned(Image.new("RGB", (1600, 1200))))
    assert open_image(file, at_least=256).size == (300, 400)
    assert open_image(file).size == (1200, 1600)


def test_an_image_passed_in_is_turned_once_and_not_changed(tmp_path):
    with Image.open(write(tmp_path / "a.jpg", turned(Image.new("RGB", (40, 20))))) as given:
        assert open_image(open_image(given)).size == (20, 40)
        assert given.size == (40, 20)


@pytest.mark.parametrize("size", [(16382, 3794), (16320, 12240)])
def test_very_large_photographs_load(tmp_path, size):
    Image.new("L", size, 90).save(tmp_path / "a.jpg")
    image = open_image(tmp_path / "a.jpg", at_least=256)
    assert image.width == -(-size[0] // 8)
    assert image.getpixel((5, 5)) == (90, 90, 90)


@pytest.mark.parametrize("side", [16000, 65000])
def test_the_pixel_limit_is_judged_from_the_header(tmp_path, side):
    with pytest.raises(UnreadableImage, match="250 megapixels"):
        open_image(write(tmp_path / "a.jpg", jpeg_claiming(side, side)))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "no such file"),
        (os.mkdir, "a folder"),
        (os.mkfifo, "not a regular file"),
        (lambda path: write(path, b""), "empty"),
        (lambda path: write(path, encoded(Image.new("RGB", (4, 4)), "EPS")), "supported format"),
        (lambda path: write(path, encoded(Image.fromarray(noise()), "JPEG")[:3000]), "truncated"),
    ],
)
def test_failures_name_the_file_and_the_reason(tmp_path, make, reason):
    make(tmp_path / "odd.jpg")
    with pytest.raises(UnreadableImage, match=r"odd\.jpg") as caught:
        open_image(tmp_path / "odd.jpg")
    error = pickle.loads(pickle.dumps(caught.value))
    assert reason in error.reason
    assert "odd" not in error.reason


def test_heic_loads_with_the_extra(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), "red")).save(tmp_path / "a.heic")
    image = open_image(tmp_path / "a.heic", at_least=16)
    assert image.size == (64, 48)
    assert np.allclose(image.getpixel((9, 9)), (255, 0, 0), atol=8)


@pytest.mark.parametrize(
    ("head", "advice"),
    [
        (b"\0\0\0\x18ftypheic", "heic extra: pip install pillow-heif"),
        (b"\xff\x0a", "jxl extra: pip install imagecodecs"),
        (b"\0\0\0\x18ftypcrx ", "raw extra: pip install rawpy"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, head, advice):
    monkeypatch.setattr(formats, "find_spec", lambda module: None)
    with pytest.raises(UnreadableImage, match=advice):
        open_image(head + bytes(64))


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    pixels = noise()
    file = write(tmp_path / "a.png", encoded(Image.fromarray(pixels), "PNG"))
    opaque = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    with file.open("rb") as opened:
        sources = [file, str(file), file.read_bytes(), opened, opened, pixels, opaque]
        for source in [*sources, np.asfortranarray(pixels), Image.fromarray(pixels)]:
            assert np.array_equal(read_resized(source, Views(resize=96, crop=96)), pixels)
    assert np.array_equal(open_image(pixels[..., 0]), pixels[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (np.zeros((8, 8, 3), np.float32), "give uint8"),
        (np.zeros((3, 8, 8), np.uint8), "channels last"),
        (np.zeros((2, 8, 8, 3), np.uint8), "not one image"),
        (np.zeros((0, 8), np.uint8), "not one image"),
        (io.StringIO("a"), "open it with 'rb'"),
        (7, "of type int"),
        (b"", "empty"),
    ],
)
def test_an_ambiguous_source_gets_its_reason(source, reason):
    with pytest.raises(UnreadableImage, match=reason):
        open_image(source)


def test_decoding_leaves_the_process_as_it_was_and_needs_no_torch(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (8, 8))).save(tmp_path / "a")
    code = """if True:
        import sys, warnings, numpy
        from PIL import Image
        state = lambda: (Image.MAX_IMAGE_PIXELS, list(warnings.filters), "HEIF" in Image.OPEN)
        before = state()
        from pipeline.images.decode import open_image
        assert open_image(sys.argv[1]).size == (8, 8) and state() == before
        import pkgutil, importlib, pipeline.images as images
        for module in pkgutil.iter_modules(images.__path__):
            importlib.import_module(f"pipeline.images.{module.name}")
        assert not {"torch", "pipeline.datasets"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "BMP"])
def test_pillows_own_limit_does_not_apply(monkeypatch, image_format):
    data = encoded(Image.fromarray(noise()), image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert open_image(data).size == (96, 96)
    monkeypatch.setattr(decode, "MAX_PIXELS", 96 * 96 - 1)
    with pytest.raises(UnreadableImage, match="more than the limit"):
        open_image(data)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_turned_tiff_comes_upright(compression):
    stored = Image.fromarray(noise()[:40])
    data = encoded(stored, "TIFF", compression=compression, tiffinfo={0x0112: 6})
    assert np.array_equal(open_image(data), np.rot90(noise()[:40], -1))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 1}])
def test_a_sound_jpeg_has_pillows_pixels(mode, options):
    data = encoded(Image.fromarray(noise()[:77, :93]).convert(mode), "JPEG", **options)
    for at_least in (None, 60, 30, 19, 1):
        with Image.open(io.BytesIO(data)) as expected:
            expected.draft("RGB", at_least and (at_least, at_least))
            assert np.array_equal(open_image(data, at_least), expected.convert("RGB"))


def zeroed_scan_fields(data):
    return data.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00")


HARMLESS = {
    "no end marker": lambda data: data[:-2],
    "padding for an end marker": lambda data: data[:-2] + bytes(300),
    "padding before the end marker": lambda data: data[:-2] + bytes(300) + data[-2:],
    "stray bytes before the end marker": lambda data: data[:-2] + b"camera 12345678" + data[-2:],
    "stray bytes in the header": lambda data: data.replace(b"\xff\xdb", b"abc\xff\xdb", 1),
    "a video after the end marker": lambda data: data + noise().tobytes(),
    "an unknown JFIF version": lambda data: data[:11] + b"\x03" + data[12:],
    "zeroed scan fields": zeroed_scan_fields,
}
DAMAGE = {
    "a block of zeros": lambda data: data[:2000] + bytes(2048) + data[4048:],
    "a lost block": lambda data: data[:2000] + data[4000:],
    "an early end marker": lambda data: data[:3000] + data[-2:],
    "a tail of zeros": lambda data: data[:3000].ljust(3 * len(data), b"\0"),
}


@pytest.mark.parametrize("oddity", HARMLESS)
def test_a_whole_jpeg_is_read_however_odd(oddity):
    data = encoded(Image.fromarray(noise()), "JPEG", quality=95)
    assert HARMLESS[oddity](data) != data
    assert np.array_equal(open_image(HARMLESS[oddity](data), 40), open_image(data, 40))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_corrupt_jpeg_data_is_an_error(damage, mode):
    data = DAMAGE[damage](encoded(Image.fromarray(noise()).convert(mode), "JPEG", quality=95))
    for source in (data, HARMLESS["stray bytes in the header"](data), zeroed_scan_fields(data)):
        with pytest.raises(UnreadableImage, match=r"corrupt|truncated"):
            open_image(source, 10)


def test_a_split_may_hold_a_jpeg_with_corrupt_data():
    data = DAMAGE["an early end marker"](encoded(Image.fromarray(noise()), "JPEG", quality=95))
    with Image.open(io.BytesIO(data)) as expected:
        assert np.array_equal(read_resized(data, Views(resize=96, crop=96), strict=False), expected)


def test_a_whole_png_is_read_whatever_its_metadata():
    notes = PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<li/>" * 300_000, zip=True)
    long = encoded(Image.fromarray(noise()), "PNG", pnginfo=notes)
    plain = encoded(Image.fromarray(noise()), "PNG", dpi=(72, 72))
    for data in (long, plain.replace(b"pHYs\0", b"pHYs\1"), plain[:-12]):
        assert np.array_equal(open_image(data), noise())
    with pytest.raises(UnreadableImage, match="truncated"):
        open_image(long[:-5000])


def icc_profile(space, tags):
    """A version 2 profile of XYZ values."""
    header = struct.pack(">I4xI4s4s4s12x4s", 0, 0x02100000, b"mntr", space, b"XYZ ", b"acsp")
    table, body = struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    data = header.ljust(128, b"\0") + table + body
    return len(data).to_bytes(4) + data[4:]


def xyz(*values):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SRGB_CURVE = b"para\0\0\0\0\0\3\0\0" + struct.pack(
    ">5i", *(round(value * 65536) for value in (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045))
)
DISPLAY_P3 = icc_profile(
    b"RGB ",
    {
        b"rXYZ": xyz(0.5151, 0.2412, -0.0011),
        b"gXYZ": xyz(0.2920, 0.6922, 0.0419),
        b"bXYZ": xyz(0.1571, 0.0666, 0.7841),
        **dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), SRGB_CURVE),
    },
)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_display_p3_becomes_srgb(image_format):
    red = Image.new("RGB", (16, 16), (234, 51, 35))  # sRGB's pure red, in Display P3
    data = encoded(red, image_format, icc_profile=DISPLAY_P3, quality=100)
    views = Views(resize=16, crop=16, colour_profiles=True)
    assert np.allclose(read_resized(data, views), (255, 0, 0), atol=8)
    assert np.array_equal(open_image(open_image(data)), open_image(data))
    assert np.allclose(read_resized(data, Views(resize=16, crop=16)), red, atol=2)


def test_an_iphones_heic_becomes_srgb():
    pillow_heif = pytest.importorskip("pillow_heif")
    red = pillow_heif.from_pillow(Image.new("RGB", (16, 16), (234, 51, 35)))
    red.save(file := io.BytesIO(), icc_profile=DISPLAY_P3, quality=-1)
    assert np.allclose(open_image(file), (255, 0, 0), atol=12)


def test_grey_and_cmyk_profiles_apply():
    linear = icc_profile(b"GRAY", {b"kTRC": b"curv" + bytes(8)})
    grey = encoded(Image.new("LA", (4, 4), (55, 255)), "PNG", icc_profile=linear)
    assert np.allclose(open_image(grey), 128, atol=1)

    # A press whose only ink that shows is the first, and prints black.
    corners = [(0, 0, 0)] * 8
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    table += ramp * 4 + bytes(np.ravel([(123, 128, 106)] * 8 + corners).tolist()) + ramp * 3
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    data = encoded(cyan, "JPEG", icc_profile=icc_profile(b"CMYK", {b"A2B0": table}))
    assert np.allclose(open_image(data), 0, atol=8)
    assert np.allclose(open_image(data, colour_profiles=False), (0, 255, 255), atol=2)


@pytest.mark.parametrize(
    "profile",
    [
        SRGB,
        b"not a profile",
        DISPLAY_P3[:200],
        DISPLAY_P3.replace(xyz(0.5151, 0.2412, -0.0011), xyz(0, 0, 0)),
        icc_profile(b"GRAY", {b"kTRC": b"curv" + bytes(8)}),
    ],
    ids=["sRGB", "junk", "cut", "zeroed", "for another mode"],
)
def test_an_srgb_or_broken_profile_changes_no_pixel(profile):
    data = encoded(Image.fromarray(noise()), "PNG", icc_profile=profile)
    assert np.array_equal(open_image(data), noise())


def test_a_raw_file_gives_its_preview_upright(tmp_path):
    pytest.importorskip("rawpy")
    preview = Image.fromarray(noise()[:64])
    expected = np.rot90(open_image(encoded(preview, "JPEG")), -1)
    data = dng_bytes(preview, orientation=6)
    for source in (write(tmp_path / "a.DNG", data), data):
        assert np.array_equal(open_image(source), expected)
    with pytest.raises(UnreadableImage, match="RAW file that is damaged"):
        open_image(write(tmp_path / "b.nef", data[:30]))


def test_a_raw_file_with_only_a_thumbnail_is_developed():
    pytest.importorskip("rawpy")
    assert open_image(dng_bytes(Image.new("RGB", (12, 8)), orientation=6)).size == (32, 48)


def test_jpeg_xl_loads_with_the_extra(monkeypatch):
    codecs = pytest.importorskip("imagecodecs")
    for pixels in (noise()[:50, :75], noise()[:64], noise()[:33, :91]):
        for stored in (pixels, pixels.astype(np.uint16) * 257):
            data = codecs.jpegxl_encode(stored, lossless=True, effort=1, numthreads=1)
            monkeypatch.setattr(decode, "MAX_PIXELS", pixels[..., 0].size)
            assert np.array_equal(open_image(data), pixels)
            with pytest.raises(UnreadableImage, match="damaged"):
                open_image(data[:200])
            monkeypatch.setattr(decode, "MAX_PIXELS", pixels[..., 0].size - 1)
            with pytest.raises(UnreadableImage, match="more than the limit"):
                open_image(data[:200])


@pytest.mark.parametrize("bits", [1, 5, 10, 12, 14])
@pytest.mark.parametrize("frames", [1, 2])
def test_jpeg_xl_of_any_depth_has_its_full_range(bits, frames):
    codecs, top = pytest.importorskip("imagecodecs"), 2**bits - 1
    stored = (noise()[:16, :24] / 255 * top).round().astype(np.uint16 if bits > 8 else np.uint8)
    pixels = np.stack([stored] * frames) if frames > 1 else stored
    data = codecs.jpegxl_encode(pixels, lossless=True, effort=1, bitspersample=bits, numthreads=1)
    assert np.allclose(open_image(data), stored / top * 255, atol=1)


def heic(image, **options):
    pytest.importorskip("pillow_heif").from_pillow(image).save(file := io.BytesIO(), **options)
    return file.getvalue()


# The signals of 18% grey and of reference white, from ITU-R BT.2408.
@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_has_its_grey_and_white_and_keeps_its_highlights(transfer, grey, white):
    def decoded(*signals):
        bands = np.repeat(np.round(255 * np.array(signals)), 32)[:, None, None]
        image = Image.fromarray(np.tile(bands, (1, 32, 3)).astype(np.uint8))
        options = {"color_primaries": 9, "matrix_coefficients": 9, "quality": -1}
        data = heic(image, transfer_characteristics=transfer, **options)
        return np.asarray(open_image(data))[16::32, 16, 1].tolist()

    assert decoded(grey, white) == pytest.approx([101, 255], abs=4)
    levels = decoded(grey, white, white + 0.08, white + 0.17)
    assert levels == sorted(set(levels)) and levels[-1] == 255


def test_the_shared_cases_have_the_plain_colours(shared):
    cases = runpy.run_path(str(shared / "images/make_cases.py"))["pixels"]()
    plain = np.asarray(open_image(cases["plain.png"]), float)
    for name, data in cases.items():
        assert np.abs(open_image(data) - plain).mean() < 6, name


def test_a_heic_comes_from_a_thumbnail_that_is_large_enough():
    data = heic(Image.new("RGB", (256, 192), "red"), thumbnails=[64])
    assert [open_image(data, n).width for n in (48, 49, None)] == [64, 256, 256]
    assert np.allclose(open_image(data, 48), (255, 0, 0), atol=8)


def test_a_large_png_profile_applies():
    red = Image.new("RGB", (4, 4), (234, 51, 35))
    data = encoded(red, "PNG", icc_profile=DISPLAY_P3 + bytes(1_500_000))
    assert np.allclose(open_image(data), (255, 0, 0), atol=8)


@pytest.mark.parametrize("spoil", [slice(0, 400), slice(700, 2000)], ids=["no JPEG", "corrupt"])
def test_a_raw_file_whose_preview_does_not_decode_is_developed(spoil):
    pytest.importorskip("rawpy")
    data = bytearray(dng_bytes(Image.fromarray(noise()[:64])))
    preview = memoryview(data)[data.index(b"\xff\xd8\xff") :][spoil]
    preview[:] = bytes(len(preview))
    assert open_image(bytes(data)).size == (48, 32)


def test_a_jpeg_repacked_as_jpeg_xl_keeps_its_pixels():
    codecs = pytest.importorskip("imagecodecs")
    jpeg = encoded(Image.fromarray(noise()), "JPEG", icc_profile=SRGB)
    assert np.array_equal(open_image(codecs.jpegxl_encode_jpeg(jpeg)), open_image(jpeg))
