"""Reads an image as a viewer shows it: upright, on white, in 8-bit RGB."""

import contextlib
import io

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ritorno.core.errors import RequestError

MAX_IMAGE_PIXELS = 80_000_000  # Above the photos of phones, and below Pillow's own warning.

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_WHITE = (255, 255, 255, 255)


def decode_image(source: bytes | Image.Image) -> Image.Image:
    """Of an animation, the first frame. The size is checked before any pixel is decoded."""
    try:
        image = source if isinstance(source, Image.Image) else _open(source)
        if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS:
            raise RequestError(
                f"it has {image.width:,} x {image.height:,} pixels; "
                f"the limit is {MAX_IMAGE_PIXELS:,}"
            )
        image.load()
        return _in_rgb(_upright(image))
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"it has too many pixels; the limit is {MAX_IMAGE_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise RequestError("it is not a JPEG, PNG, WebP, GIF or BMP image") from None
    except Exception as problem:  # Pillow's decoders raise errors of many kinds.
        raise RequestError(f"it is damaged: {problem}") from None


def _open(data: bytes) -> Image.Image:
    if data[4:8] == b"ftyp" and data[8:11] in (b"iso", b"mp4", b"qt ", b"M4V"):
        raise RequestError("video is not supported")
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # A viewer shows the pixels even if it cannot read the tags.
        return image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which a plain conversion would clip to white.
        key = image.info.get("transparency")
        wide = image.convert("I")
        grey = wide.point([(value + 128) // 257 for value in range(2**16)], "L")
        if key is not None:
            grey.putalpha(wide.point([255 * (value != key) for value in range(2**16)], "L"))
        grey.info.clear()
        image = grey
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            screen = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    return image.convert("RGB")
