"""Recognises an image file, and brings its picture into the form that models expect."""

from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image


def image_format(file: bytes) -> str | None:
    if file.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if file.startswith(b"\x89PNG\r\n\x1a\n"):
        return "PNG"
    return "WEBP" if file.startswith(b"RIFF") and file[8:12] == b"WEBP" else None


def upright(image: "Image") -> "Image":
    from PIL import ImageOps

    image.load()
    # Cameras and editors write much broken EXIF, and such a picture is still good.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def converted(image: "Image", mode: str) -> "Image":
    """The image in a colour mode. As in transformers, transparency is simply dropped."""
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits to 8 rather than scale them.
        image = image.point(lambda level: level / 256)
    image.info.pop("transparency", None)
    return image if image.mode == mode else image.convert(mode)
