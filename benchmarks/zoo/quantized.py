"""Statically quantized copies of the zoo's image classifiers, made by ONNX Runtime's quantizer."""

from pathlib import Path

import onnx
from onnxruntime import quantization

from benchmarks.zoo.catalog import model_folder, read_cases
from benchmarks.zoo.common import Cases, Feed
from benchmarks.zoo.vision import photos

# The form of the file and the type of its activations. QDQ is the quantizer's default, and its
# documentation advises unsigned activations for the operator form.
_FORMS = {
    "qdq": (quantization.QuantFormat.QDQ, quantization.QuantType.QInt8),
    "qoperator": (quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8),
}


class _Photographs(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self._feeds = ({"pixel_values": photo[None]} for photo in photos(count))

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def static(source: str, form: str, path: Path) -> Cases:
    """Weights use all 8 bits, with a scale for each channel."""
    folder = model_folder(source, path.parents[2])
    quant_format, activation_type = _FORMS[form]
    # The quantizer loses track of external data, so it starts from a copy in one file.
    onnx.save(onnx.load(folder / "model.onnx"), path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path,
        path,
        _Photographs(8),
        quant_format=quant_format,
        per_channel=True,
        activation_type=activation_type,
    )
    cases = read_cases(folder).items()
    return {name.removeprefix("inputs").removeprefix("-"): feed for name, feed in cases}
