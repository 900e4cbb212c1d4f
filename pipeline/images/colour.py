"""From any of Pillow's modes, an embedded colour profile or HDR to 8-bit sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from pipeline.images.containers import PQ

# sRGB profiles differ in rounding. Display P3 moves the probe's colours by about 10 levels.
SAME_AS_SRGB = 1.0
PROBE = Image.fromarray(np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8))
WHITE_NITS = 203  # the reference white of HDR (ITU-R BT.2408)
# Linear RGB to sRGB's primaries, by the number that ITU-T H.273 gives BT.2020 and Display P3.
TO_SRGB_PRIMARIES = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}


def to_srgb(image: Image.Image, colour_profiles: bool) -> Image.Image:
    """`image` in mode RGB, with transparency flattened on white.

    Args:
        image: loaded, in any mode but F. It may be returned as it is.
        colour_profiles: whether to apply its ICC profile. One that is broken is ignored.
    """
    profile = image.info.get("icc_profile") if colour_profiles else None
    if image.mode == "F":
        raise ValueError("floating-point pixels have no defined range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        image = _to_eight_bits(image)
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = _on_white(image)
    if isinstance(profile, bytes) and (transform := _transform(profile, mode)):
        converted = transform.apply(image if image.mode == mode else image.convert(mode))
        converted.info.clear()  # or a second call would apply the profile again
        return converted
    return image if image.mode == "RGB" else image.convert("RGB")


def from_hdr(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """An HDR `image` in sRGB, given the H.273 numbers of its `primaries` and `transfer` function.

    With 1 as reference white and p as the image's peak, Reinhard's x (1 + x / p^2) / (1 + x) takes
    p to 1. It changes nothing where p is 1.
    """
    signal = np.arange(256, dtype=np.float32) / 255
    if transfer == PQ:  # both curves are those of ITU-R BT.2100
        root = signal ** (32 / 2523)
        nits = 10000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 299 / 16 * root)) ** (
            8192 / 1305
        )
    else:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal < 0.5, signal**2 / 3, upper) ** 1.2
    light, pixels = nits / WHITE_NITS, np.array(image.convert("RGB"))
    peak = max(1, light[int(np.percentile(pixels[::4, ::4].max(2), 99))])
    light *= (1 + light / peak**2) / (1 + light)
    matrix = np.array(TO_SRGB_PRIMARIES.get(primaries, np.eye(3)), np.float32).T
    for rows in np.array_split(pixels, 1 + pixels.size // 2**20):  # to bound the memory
        linear = (light[rows] @ matrix).clip(0, 1)
        encoded = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
        rows[...] = (255 * encoded).round()
    result = Image.fromarray(pixels)
    if image.has_transparency_data:
        result.putalpha(image.getchannel("A"))
    result.info = image.info  # it holds an AVIF's orientation
    return result


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform to sRGB, or None if `profile` is broken, is for another `mode` or is sRGB."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # so that threads can share it
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    probe = PROBE.convert(mode)
    colours = np.asarray(transform.apply(probe), np.int16)
    is_srgb = np.abs(colours - np.asarray(probe.convert("RGB"))).mean() < SAME_AS_SRGB
    # A profile whose tables are zeroed still opens, and would turn every image one colour.
    is_flat = np.ptp(colours, axis=1).min() < 64
    return None if is_srgb or is_flat else transform


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """16-bit grey scaled to 8 bits. Pillow's own conversion would clip it to white."""
    values = np.asarray(image)
    if values.min() < 0 or values.max() > 0xFFFF:
        raise ValueError("32-bit pixels have no defined range; save it with 8 or 16 bits")
    return Image.fromarray((values >> 8).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(rgba, mask=rgba)
    return flat
