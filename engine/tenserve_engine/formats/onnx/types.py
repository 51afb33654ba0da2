"""The types that a file declares."""

from onnx import TensorShapeProto, TypeProto

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.onnx.tensors import element_type
from tenserve_engine.formats.onnx.text import text
from tenserve_engine.ir import (
    MAX_RANK,
    Dim,
    DType,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    ValueType,
    dims,
)


class TypeDecoder:
    """Gives dimensions of one name one symbol, throughout a model."""

    def __init__(self) -> None:
        self._symbols: dict[str, Dim] = {}

    def decode(self, declared: TypeProto) -> ValueType | None:
        match declared.WhichOneof("value"):
            case "tensor_type":
                return self._tensor(declared.tensor_type)
            case "sparse_tensor_type":
                return self._tensor(declared.sparse_tensor_type)
            case "sequence_type":
                return SequenceType(self.decode(declared.sequence_type.elem_type))
            case "optional_type":
                return OptionalType(self.decode(declared.optional_type.elem_type))
            case "map_type":
                entry = declared.map_type
                return MapType(_dtype(entry.key_type), self.decode(entry.value_type))
        return None

    def _tensor(self, tensor: TypeProto.Tensor | TypeProto.SparseTensor) -> TensorType:
        if len(tensor.shape.dim) > MAX_RANK:
            raise LoadError(
                f"it has {len(tensor.shape.dim)} dimensions, and the limit is {MAX_RANK}"
            )
        shape = tuple(map(self._dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
        return TensorType(_dtype(tensor.elem_type), shape)

    def _dimension(self, dimension: TensorShapeProto.Dimension) -> Dim:
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            return dimension.dim_value
        name = text(dimension.dim_param)
        if not name:
            return dims.symbol()
        if name not in self._symbols:
            self._symbols[name] = dims.symbol(name)
        return self._symbols[name]


def _dtype(code: int) -> DType | None:
    return element_type(code) if code else None
