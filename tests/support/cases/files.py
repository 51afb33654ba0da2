"""Valid and commonly tolerated ways to write a model into a file."""

import numpy as np
import onnx
from onnx import TensorProto

from tests.support.cases.parts import Case, f32, i64, normal, parse


def move_outside(tensor, **entries):
    """Point a tensor at external data and return the bytes that it held."""
    data = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return data


def varint(number):
    number &= 2**64 - 1
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes(out) + bytes([number])


def with_packing_swapped(message):
    """Serialize a message, packing the lists that are usually unpacked and vice versa."""

    def tag(spec, wire_type):
        return varint(spec.number << 3 | wire_type)

    def block(spec, payload):
        return tag(spec, 2) + varint(len(payload)) + payload

    parts = []
    for spec, value in message.ListFields():
        if spec.message_type:
            children = [value] if hasattr(value, "ListFields") else value
            parts += [block(spec, with_packing_swapped(child)) for child in children]
        elif spec.name in ("dims", "ints"):
            parts.append(block(spec, b"".join(map(varint, value))))
        elif spec.name == "floats":
            parts.append(block(spec, np.array(value, "<f4").tobytes()))
        elif spec.name == "float_data":
            parts += [tag(spec, 5) + np.array(v, "<f4").tobytes() for v in value]
        elif spec.name == "int64_data":
            parts += [tag(spec, 0) + varint(v) for v in value]
        else:
            parts.append(type(message)(**{spec.name: value}).SerializeToString())
    return b"".join(parts)


def initializers_listed_as_inputs(rng):
    """Weights that an IR 3 file also lists as graph inputs need not be supplied."""
    w, b = normal(rng, 3, 2), normal(rng, 2)
    model = parse(
        """g (float[3,2] w, float[2,3] x, float[2] b) => (float[2,2] y) {
            y = Gemm(x, w, b)
        }""",
        opset=8,
        ir=3,
        w=w,
        b=b,
    )
    return Case(model, {"x": normal(rng, 2, 3)}, lambda x: {"y": x @ w + b})


def unsorted_nodes(rng):
    """Nodes stored out of dependency order (off-spec, but common) still run."""
    w = normal(rng, 3, 3)
    model = parse(
        """g (float[2,3] x) => (float[2,3] y) {
            y = Add(active, scaled)
            active = Relu(product)
            scaled = Mul(x, half)
            product = MatMul(x, w)
            half = Constant<value = float {0.5}>()
        }""",
        w=w,
    )
    return Case(model, {"x": normal(rng, 2, 3)}, lambda x: {"y": np.maximum(x @ w, 0) + x / 2})


def external_data_location_only(rng):
    """External data with no offset or length is the whole file, found relative to the model."""
    w, b = normal(rng, 3, 4), normal(rng, 4)
    model = parse("g (float[2,3] x) => (float[2,4] y) { y = Gemm(x, w, b) }", w=w, b=b)
    places = zip(model.graph.initializer, ["weights/dense.weight", "dense.bias"], strict=True)
    files = {path: move_outside(tensor, location=path) for tensor, path in places}
    return Case(model, {"x": normal(rng, 2, 3)}, lambda x: {"y": x @ w + b}, files)


def tensor_storage_forms(rng):
    """int32_data holds float16 bits, signed int8 and bool; raw_data may start at any byte."""
    half, small = np.float16([1.5, -0.25, 0.0, 1000.0]), np.int8([-128, -1, 5, 127])
    keep, w, order = np.array([True, False, False, True]), normal(rng, 4, 4), i64([3, 0, 2, 1])
    model = parse(
        """g (float[4] x) => (float[4] with_half, float[4] with_int8, float[4] with_bool,
                              float[4] with_raw) {
            half32 = Cast<to = 1>(half)
            with_half = Add(x, half32)
            small32 = Cast<to = 1>(small)
            with_int8 = Add(x, small32)
            with_bool = Where(keep, x, small32)
            product = MatMul(x, w)
            with_raw = Gather(product, order)
        }""",
        w=w,
        order=order,
    )
    for name, kind, values in [
        ("half", TensorProto.FLOAT16, half.view(np.uint16)),
        ("small", TensorProto.INT8, small),
        ("keep", TensorProto.BOOL, keep),
    ]:
        tensor = model.graph.initializer.add(name=name, data_type=kind, dims=[4])
        tensor.int32_data.extend(map(int, values))
    while any(model.SerializeToString().index(v.tobytes()) % v.itemsize == 0 for v in (w, order)):
        model.graph.name += "g"  # lengthen the file until neither raw_data is aligned
    return Case(
        model,
        {"x": normal(rng, 4)},
        lambda x: {
            "with_half": x + half,
            "with_int8": x + small,
            "with_bool": np.where(keep, x, small),
            "with_raw": (x @ w)[order],
        },
    )


def repeated_field_encodings(rng):
    """Repeated numbers, negative ones too, read the same whether packed or unpacked."""
    model = parse(
        """g (float[2,3] x) => (float[2] y)
        <float[3,2] w = {0.5, -1.0, 2.0, 0.25, -3.0, 1.5}, int64[3] shape = {2, -1, 2}> {
            product = MatMul(x, w)
            bias = Constant<value_floats = [0.125, -4.0]>()
            shifted = Add(product, bias)
            cube = Reshape(shifted, shape)
            turned = Transpose<perm = [2, 0, 1]>(cube)
            y = ReduceMean<axes = [-1, -2], keepdims = 0>(turned)
        }"""
    )
    data = with_packing_swapped(model)
    assert data != model.SerializeToString() and onnx.load_from_string(data) == model
    w, bias = f32([[0.5, -1], [2, 0.25], [-3, 1.5]]), f32([0.125, -4])
    return Case(data, {"x": normal(rng, 2, 3)}, lambda x: {"y": (x @ w + bias).mean(0)})


def dim_value_minus_one(rng):
    """A declared dim_value of -1 (off-spec, but common) means any size, each one unrelated."""
    model = parse(
        """g (float[-1,2,-1] x) => (float[-1,-1] y, int64[3] shape) {
            shape = Shape(x)
            rows = Gather(shape, first)
            target = Concat<axis = 0>(rows, rest)
            y = Reshape(x, target)
        }""",
        first=i64([0]),
        rest=i64([-1]),
    )
    return Case(
        model, {"x": normal(rng, 3, 2, 5)}, lambda x: {"y": x.reshape(3, 10), "shape": [3, 2, 5]}
    )


def local_functions_nested(rng):
    """Each call of a local function gets its own names, passed attributes and defaults."""
    model = parse(
        """g (float[2,3] x) => (float[2,3] y) {
            t = layers.Block<slope = 0.5>(x)
            u = layers.Block(x)
            y = Sub(t, u)
        }
        <domain: "layers", opset_import: ["" : 18, "layers" : 1]>
        Block <slope: float = 0.125> (a) => (b) {
            t = layers.Leak<amount: float = @slope>(a)
            b = Mul(t, t)
        }
        <domain: "layers", opset_import: ["" : 18]>
        Leak <amount> (a) => (b) {
            t = LeakyRelu<alpha: float = @amount>(a)
            b = Add(t, a)
        }""",
        opset=18,
        ir=9,
    )
    model.opset_import.add(domain="layers", version=1)

    def block(x, slope):
        return (np.where(x < 0, slope * x, x) + x) ** 2

    return Case(
        model,
        {"x": f32([[-2, -1, 0.5], [3, -0.5, -4]])},
        lambda x: {"y": block(x, 0.5) - block(x, 0.125)},
    )


BUILDERS = [
    initializers_listed_as_inputs,
    unsorted_nodes,
    external_data_location_only,
    tensor_storage_forms,
    repeated_field_encodings,
    dim_value_minus_one,
    local_functions_nested,
]
