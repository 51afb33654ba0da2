"""Resizes, crops and scales a picture as a folder's `preprocessor_config.json` says."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypeAlias

import numpy as np
from msgspec import Meta, Struct, field

from tenserve.errors import SetupError
from tenserve.tasks.folder import Folder

if TYPE_CHECKING:
    from PIL.Image import Image

Size: TypeAlias = tuple[int, int]
"""Width and height, in Pillow's order."""

_Length = Annotated[int, Meta(gt=0, le=2**14)]
# msgspec crashes on a union of a constrained number and a tuple.
_Pair = Annotated[list[_Length], Meta(min_length=2, max_length=2)]
_Fraction = Annotated[float, Meta(gt=0.1, le=2)]
_FILE = "preprocessor_config.json"
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
# For these, a size that is one number is the shorter edge. For others it is a square.
_SHORTER_EDGE = ("CLIP", "ChineseCLIP", "Bit", "MobileNet", "MobileViT", "ViTHybrid", "Levit")
_CONVNEXT_WARPS_FROM = 384


class _Sizes(Struct):
    height: _Length | None = None
    width: _Length | None = None
    shortest_edge: _Length | None = None


class _Transformers(Struct):
    image_processor_type: str = ""
    feature_extractor_type: str = ""
    do_resize: bool = True
    size: _Length | _Pair | _Sizes = 224
    resample: Annotated[int, Meta(ge=0, le=5)] = _FILTERS["bilinear"]
    do_center_crop: bool = True
    crop_size: _Length | _Pair | _Sizes | None = None
    crop_pct: _Fraction | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    image_mean: float | list[float] = 0.5
    image_std: float | list[float] = 0.5
    include_top: bool = False
    do_flip_channel_order: bool = True

    def is_for(self, *families: str) -> bool:
        return (self.image_processor_type or self.feature_extractor_type).startswith(families)


class _Timm(Struct):
    input_size: tuple[int, _Length, _Length]
    interpolation: str = "bicubic"
    crop_pct: _Fraction = 0.875
    crop_mode: str = "center"
    mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])


class _TimmConfig(Struct):
    pretrained_cfg: _Timm | None = None
    interpolation: str | None = None


@dataclass(frozen=True, kw_only=True)
class Preprocessor:
    resize: Size | int | None
    """The size to stretch to, or the length to give the shorter edge."""
    resample: int
    crop: Size | None
    rounds_crop: bool = False
    """torchvision rounds the corner of a centre crop, where transformers rounds it down."""
    scale: np.ndarray
    shift: np.ndarray
    """With `scale`, what maps each channel's bytes to the model's numbers."""
    is_bgr: bool = False

    @property
    def size(self) -> Size:
        size = self.crop or self.resize
        if not isinstance(size, tuple):
            raise SetupError(f"{_FILE} does not bring pictures to one size")
        return size

    def __call__(self, image: "Image") -> np.ndarray:
        """An image as the model's numbers, in float32 with channels first."""
        pixels: np.ndarray = np.atleast_3d(np.asarray(self._fit(image))) * self.scale + self.shift
        return np.moveaxis(pixels[..., ::-1] if self.is_bgr else pixels, -1, 0)

    def resized(self, size: Size) -> Size:
        """The size that a picture has before it is cropped."""
        if isinstance(self.resize, int):
            return self.resize * size[0] // min(size), self.resize * size[1] // min(size)
        return self.resize or size

    def _fit(self, image: "Image") -> "Image":
        image = image.resize(self.resized(image.size), self.resample)
        whole = round if self.rounds_crop else math.floor
        width, height = self.size
        left, top = whole((image.width - width) / 2), whole((image.height - height) / 2)
        # Where the picture is smaller than the crop, this pads it with black.
        return image.crop((left, top, left + width, top + height))


def has_preprocessor(folder: Folder) -> bool:
    return bool(folder.find(_FILE) or _timm_config(folder))


def load_preprocessor(folder: Folder) -> Preprocessor:
    if timm := _timm_config(folder):
        return _for_timm(timm)
    folder.read_json(_FILE)
    return _for_transformers(folder.parse(_FILE, _Transformers))


def _timm_config(folder: Folder) -> _Timm | None:
    """timm's settings, which timm nests in `config.json` and optimum puts at its top."""
    config = folder.parse("config.json", _TimmConfig)
    is_flat = config.interpolation and not config.pretrained_cfg and not folder.find(_FILE)
    return folder.parse("config.json", _Timm) if is_flat else config.pretrained_cfg


def _for_timm(config: _Timm) -> Preprocessor:
    _, height, width = config.input_size
    if config.crop_mode not in ("center", "squash") or config.interpolation not in _FILTERS:
        how = f"{config.crop_mode!r} cropping with {config.interpolation!r} resizing"
        raise SetupError(f"config.json: {how} is not supported")
    enlarged = (math.floor(width / config.crop_pct), math.floor(height / config.crop_pct))
    scale, shift = _normalization(1 / 255, 0, config.mean, config.std)
    return Preprocessor(
        resize=enlarged if config.crop_mode == "squash" else min(enlarged),
        resample=_FILTERS[config.interpolation],
        crop=(width, height),
        rounds_crop=True,
        scale=scale,
        shift=shift,
    )


def _for_transformers(config: _Transformers) -> Preprocessor:
    resize = _size(config.size, is_edge=config.is_for(*_SHORTER_EDGE))
    crop = _square(_size(config.crop_size)) if config.crop_size and config.do_center_crop else None
    if config.crop_pct or config.is_for("ConvNext"):
        crop = _square(resize)
        warps = crop[0] >= _CONVNEXT_WARPS_FROM and not config.is_for("PoolFormer")
        resize = crop if warps else int(crop[0] / (config.crop_pct or 0.875))
    elif config.is_for("Levit") and isinstance(resize, int):
        resize = resize * 256 // 224

    is_mobilevit = config.is_for("MobileViT")
    normalizes = not is_mobilevit and config.do_normalize
    scale, shift = _normalization(
        config.rescale_factor if config.do_rescale else 1,
        -1 if config.do_rescale and config.rescale_offset else 0,
        config.image_mean if normalizes else 0,
        config.image_std if normalizes else 1,
    )
    if config.include_top:  # EfficientNet divides by the deviation twice.
        scale, shift = (part / np.array(config.image_std, np.float32) for part in (scale, shift))
    return Preprocessor(
        resize=resize if config.do_resize else None,
        resample=config.resample,
        crop=crop,
        scale=scale,
        shift=shift,
        is_bgr=is_mobilevit and config.do_flip_channel_order,
    )


def _size(size: int | list[int] | _Sizes, is_edge: bool = False) -> Size | int:
    match size:
        case int():
            return size if is_edge else (size, size)
        case (height, width) | _Sizes(height=int(height), width=int(width)):
            return width, height
        case _Sizes(shortest_edge=int(edge)):
            return edge
    raise SetupError(f"{_FILE}: a size needs a height and a width, or a shortest_edge")


def _square(size: Size | int) -> Size:
    return (size, size) if isinstance(size, int) else size


def _normalization(
    factor: float, offset: float, mean: float | list[float], deviation: float | list[float]
) -> tuple[np.ndarray, np.ndarray]:
    if {np.size(mean), np.size(deviation)} - {1, 3} or not np.all(deviation):
        raise SetupError("a picture's mean and deviation need one or three numbers, and no 0")
    scale, shift = np.divide(factor, deviation), np.subtract(offset, mean) / deviation
    return np.array(scale, np.float32, ndmin=1), np.array(shift, np.float32, ndmin=1)
