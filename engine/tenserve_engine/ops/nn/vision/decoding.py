"""ImageDecoder, through Pillow."""

import importlib.util
import io

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops import budget
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.tensor.operands import require_choice, require_rank

# The standard's list. Pillow reads many more, some of them by running other programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@op("ImageDecoder", since=20, shape=lambda site: (None, None, _CHANNELS[site["pixel_format"]]))
class ImageDecoder:
    def __init__(self, *, pixel_format: str = "RGB") -> None:
        require_choice("pixel_format", pixel_format, _CHANNELS)
        if importlib.util.find_spec("PIL") is None:
            raise OperatorError("decoding images needs Pillow; run `pip install pillow`")
        self.pixel_format = pixel_format

    def __call__(self, stream: Array, /) -> Array:
        """As the standard asks, what cannot be decoded gives an empty image."""
        from PIL import Image

        require_rank("the encoded stream", stream, 1)
        channels = _CHANNELS[self.pixel_format]
        try:
            with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
                budget.reserve(image.width * image.height * (4 + channels))
                # Pillow would clip 16-bit grey to 8 bits, where it scales 16-bit colour.
                deep = image.mode.startswith("I")
                source = (
                    Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if deep else image
                )
                pixels = np.atleast_3d(np.array(source.convert("RGB" if channels == 3 else "L")))
        except OperatorError:
            raise
        except Image.DecompressionBombError as error:
            raise OperatorError(f"the image is too large to decode: {error}") from error
        except (OSError, SyntaxError, ValueError):
            return np.empty((0, 0, channels), np.uint8)
        return pixels[..., ::-1] if self.pixel_format == "BGR" else pixels
