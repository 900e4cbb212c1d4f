"""From any of Pillow's modes, and from an embedded colour profile, to 8-bit sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

# sRGB profiles differ in rounding. Display P3 moves the probe's colours by about 10 levels.
SAME_AS_SRGB = 1.0
PROBE = Image.fromarray(np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8))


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


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is broken, is for another mode or is sRGB."""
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
    # A profile whose tables are zeroed still opens, and would turn every picture one colour.
    is_flat = np.ptp(colours, axis=1).min() < 64
    return None if is_srgb or is_flat else transform


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit grey white."""
    values = np.asarray(image)
    if values.min() < 0 or values.max() > 0xFFFF:
        raise ValueError("32-bit pixels have no defined range; save it with 8 or 16 bits")
    return Image.fromarray((values >> 8).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(rgba, mask=rgba)
    return flat
