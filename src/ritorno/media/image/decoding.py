"""Reads an image as a viewer shows it: upright, on white, in 8-bit RGB."""

import contextlib
import io
import math
import threading
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_IMAGE_PIXELS

Size = tuple[int, int]
"""Width and height, as in Pillow."""

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "TIFF")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_WHITE = (255, 255, 255, 255)
_SIDEWAYS = (5, 6, 7, 8)  # EXIF's orientations that swap width and height.
# An image with more pixels than a phone's usual photo is large. It is shrunk as it is decoded.
_LARGE_PIXELS = 1 << 24
_STRIP_PIXELS = 1 << 20
# A decoded pixel takes four bytes, so only so many images are decoded at a time.
_LARGE_TURNS, _OTHER_TURNS = threading.Semaphore(1), threading.Semaphore(4)


class ImageFile:
    """An image whose size is known and checked before any pixel is decoded. Of an animation, the
    first frame is read."""

    def __init__(self, source: bytes | Image.Image) -> None:
        self._is_own, self._source = not isinstance(source, Image.Image), source
        with _naming_faults():
            self._image = source if isinstance(source, Image.Image) else _open(source)
        self.size = width, height = self._image.size
        """As it is stored, and after `decode` as it is shown."""
        if not 0 < width * height <= MAX_IMAGE_PIXELS:
            raise RequestError(
                f"it has {width:,} x {height:,} pixels; the limit is {MAX_IMAGE_PIXELS:,}"
            )
        self._is_large = width * height > _LARGE_PIXELS
        self.turn = _LARGE_TURNS if self._is_large else _OTHER_TURNS
        """To be held for as long as the decoded image is."""

    def decode(self, needed: Size | None = None) -> Image.Image:
        """A large image may come out smaller than its `size`, but no smaller than `needed`."""
        image, needed = self._image, needed or self.size
        with _naming_faults():
            try:
                self._load(image, needed)
            except OSError:
                if not isinstance(self._source, bytes) or not _lacks_only_its_end(self._source):
                    raise
                image.close()
                self._load(image := _open(self._source + _JPEG_END), needed)
            orientation = _orientation(image)
            shrink = min(image.width // needed[0], image.height // needed[1])
            rgb = _in_rgb_strips(image, max(shrink, 1)) if self._is_large else _in_rgb(image)
            if self._is_own:
                image.close()
            if orientation in _SIDEWAYS:
                self.size = self.size[1], self.size[0]
            rgb.info.clear()
            rgb.getexif()[ExifTags.Base.Orientation] = orientation
            ImageOps.exif_transpose(rgb, in_place=True)
        return rgb

    def _load(self, image: Image.Image, needed: Size) -> None:
        if self._is_large and self._is_own:
            image.draft(None, needed)  # JPEG can be decoded at a half, quarter or eighth.
        image.load()


@contextlib.contextmanager
def _naming_faults() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"it has too many pixels; the limit is {MAX_IMAGE_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise RequestError("it is not a JPEG, PNG, WebP, GIF, BMP, AVIF or TIFF image") from None
    except MemoryError:
        raise RequestError("there is too little memory to decode it now", status=503) from None
    except Exception as problem:  # Pillow's decoders raise errors of many kinds.
        raise RequestError(f"it is damaged: {problem}") from None


def _open(data: bytes) -> Image.Image:
    if data[4:8] == b"ftyp" and data[8:11] in (b"iso", b"mp4", b"qt ", b"M4V"):
        raise RequestError("it is a video, which goes in a video_url part")
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _lacks_only_its_end(data: bytes) -> bool:
    """Whether it is a JPEG that has all its pixels, so that no bytes after it change them."""

    def pixels(filler: bytes) -> bytes:
        with _open(data + filler + _JPEG_END) as image:
            image.draft(None, (1, 1))
            return image.tobytes()

    return data.startswith(_JPEG_START) and pixels(b"") == pixels(bytes(range(1, 255)) * 4)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows the pixels even if it cannot read the tags.
        return 1


def _in_rgb_strips(image: Image.Image, shrink: int) -> Image.Image:
    """Converts and shrinks a few rows at a time, so that no second copy of the whole is made."""
    rows = math.ceil(_STRIP_PIXELS / image.width / shrink) * shrink
    result = Image.new("RGB", (-(-image.width // shrink), -(-image.height // shrink)), None)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        result.paste(_in_rgb(strip).reduce(shrink), (0, top // shrink))
    return result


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
