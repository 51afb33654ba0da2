"""Labels for JPEG, PNG and WebP files."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from tenserve.errors import InvalidRequest, SetupError, TooLarge
from tenserve.tasks.architecture import Architecture
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.folder import Folder
from tenserve.tasks.image_files import converted, image_format, upright
from tenserve.tasks.labels import Head, Scored
from tenserve.tasks.preprocessor import load_preprocessor
from tenserve.tasks.signature import takes_images
from tenserve.tasks.steps import Step
from tenserve_engine import Model

if TYPE_CHECKING:
    from PIL.Image import Image

Holding: TypeAlias = Callable[[int], AbstractContextManager[object]]
"""Takes a number of bytes, and gives a context in which that much memory is reserved."""

_DEFAULT_TOP_K = 5
# Pillow keeps four bytes for a pixel, and turning or converting a picture copies it.
_BYTES_PER_PIXEL = 8


class ImageClassifier:
    name: ClassVar[str] = "image-classification"

    def __init__(self, model: Model, folder: Folder, config: TaskConfig) -> None:
        self._preprocess = load_preprocessor(folder)
        self._head = Head(model, folder, config, rank=2)
        self._max_pixels = config.max_image_pixels
        if not takes_images(model):
            raise SetupError("an image model needs one input, of shape [batch, channels, h, w]")
        (self._input,) = model.inputs
        shape = self._input.shape or ()
        self._channels_last = shape[3] in (1, 3)
        channels, size = (shape[3], shape[1:3]) if self._channels_last else (shape[1], shape[2:])
        width, height = self._preprocess.size
        if any(isinstance(a, int) and a != b for a, b in zip(size, (height, width), strict=True)):
            raise SetupError(f"pictures become {height} by {width}, but the input is {self._input}")
        self._mode = "L" if 1 in (channels, Architecture.of(folder).num_channels) else "RGB"

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "image_size": list(self._preprocess.size[::-1]),
            "max_image_pixels": self._max_pixels,
            "labels": self._head.labels,
        }

    def check(self, files: Sequence[bytes]) -> None:
        """Refuse the first file whose header shows that it cannot be taken."""
        for index, file in enumerate(files):
            self._open(file, index)

    def classify(
        self, files: Sequence[bytes], *, top_k: int | None = None, holding: Holding = nullcontext
    ) -> Iterator[Step[list[Scored]]]:
        """The labels of each picture, best first."""
        finish = partial(self._head.best, top_k or _DEFAULT_TOP_K)
        for index, file in enumerate(files):
            yield Step({self._input.name: self._pixels(file, index, holding)}, finish)

    def _pixels(self, file: bytes, index: int, holding: Holding) -> np.ndarray:
        image = self._open(file, index)
        with holding(self._peak_pixels(image) * _BYTES_PER_PIXEL):
            with self._decoding(index):
                image = converted(upright(image), self._mode)
            pixels = self._preprocess(image)
        if self._channels_last:
            pixels = np.moveaxis(pixels, 0, -1)
        return np.ascontiguousarray(pixels[None], self._input.dtype)

    def _open(self, file: bytes, index: int) -> "Image":
        """Open an image and check its size, from its header alone."""
        from PIL import Image

        if (kind := image_format(file)) is None:
            raise InvalidRequest(f"image {index} is not a JPEG, PNG or WebP file")
        with self._decoding(index):
            image = Image.open(io.BytesIO(file), formats=[kind])
        if (pixels := self._peak_pixels(image)) > self._max_pixels:
            raise TooLarge(
                f"image {index} is {image.width} by {image.height}, which takes {pixels} pixels; "
                f"the limit, max_image_pixels, is {self._max_pixels}"
            )
        return image

    def _peak_pixels(self, image: "Image") -> int:
        """The pixels of an image before or after resizing, which makes a thin strip grow."""
        return max(math.prod(image.size), math.prod(self._preprocess.resized(image.size)))

    @contextmanager
    def _decoding(self, index: int) -> Iterator[None]:
        from PIL import Image, UnidentifiedImageError

        try:
            yield
        except Image.DecompressionBombError:
            raise TooLarge(f"image {index} is past max_image_pixels, {self._max_pixels}") from None
        except UnidentifiedImageError:
            raise InvalidRequest(f"image {index} is damaged: its header cannot be read") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            raise InvalidRequest(f"image {index} is damaged: {error}") from None
