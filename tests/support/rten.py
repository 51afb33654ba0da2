"""RTen's own converter and generated decoder, and a check of FlatBuffers' rules."""

import contextlib
import io
import struct
from unittest import mock

import flatbuffers
import numpy as np
from rten_convert import converter
from rten_convert import schema_generated as upstream

from tenserve_engine import load
from tenserve_engine.formats.rten import schema
from tenserve_engine.formats.rten.flatbuffer import layout

_NARROWED = {"bool": np.int32, "int64": np.int32, "float16": np.float32}


def rten_convert(model, folder, *flags):
    """The path of the converter's file for the model's bytes, or None if it refuses them."""
    source, target = folder / "source.onnx", folder / "converted.rten"
    source.write_bytes(model)
    command = ["rten-convert", *flags, str(source), str(target)]
    with mock.patch("sys.argv", command), contextlib.redirect_stderr(io.StringIO()):
        try:
            converter.main()
        except Exception:
            return None
    return target


def save(model, folder, **keywords):
    """The path of our own file for the model, after checking that it would pass verification."""
    path = folder / "saved.rten"
    load(model).save(path, **keywords)
    verify(path.read_bytes())
    return path


def narrowed(item):
    """Values, in any lists and dicts, with the types that they have in a `.rten` model."""
    if isinstance(item, dict):
        return {name: narrowed(value) for name, value in item.items()}
    if isinstance(item, list):
        return [narrowed(value) for value in item]
    array = np.asarray(item)
    if array.dtype == np.int64:
        array = np.asarray(array.clip(-(2**31), 2**31 - 1))
    return array.astype(_NARROWED.get(array.dtype.name, array.dtype))


def sections(data):
    """The FlatBuffers part and the tensor section."""
    if data[:4] != b"RTEN":
        return data, b""
    version, start, length, tensors = struct.unpack_from("<IQQQ", data, 4)
    assert version == 2
    assert 32 <= start <= start + length <= tensors <= len(data)
    assert tensors % 64 == 0
    return data[start : start + length], data[tensors:]


def decode_upstream(data):
    """The model as objects of the converter's generated schema, and its tensor section."""
    tables, tensors = sections(data)
    return upstream.ModelT.InitFromPackedBuf(tables), tensors


def verify(data):
    """Assert what the FlatBuffers verifier in RTen demands of a file."""
    buffer, _ = sections(data)

    def number(code, position):
        size = struct.calcsize(code)
        assert position % size == 0, f"a number of {size} bytes at {position}"
        assert 0 <= position <= len(buffer) - size
        return struct.unpack_from(code, buffer, position)[0]

    def follow(position):
        assert number("<I", position) > 0
        return position + number("<I", position)

    def items(position, size):
        start = follow(position) + 4
        end = start + number("<I", start - 4) * size
        assert end <= len(buffer)
        return range(start, end, size)

    def table(description, position, depth):
        assert depth <= 64
        vtable = position - number("<i", position)
        length, table_length = number("<H", vtable), number("<H", vtable + 2)
        assert length % 2 == 0
        assert position + table_length <= len(buffer)
        offsets = [number("<H", at) for at in range(vtable + 4, vtable + length, 2)]
        assert all(offset == 0 or 4 <= offset < table_length for offset in offsets)
        slots = iter(offsets)
        for field in description.fields:
            kind, offset = field.kind, next(slots, 0)
            if isinstance(kind, layout.Union):
                tag, offset = offset and number("B", position + offset), next(slots, 0)
                assert bool(tag) == bool(offset), f"half of the union {field.name}"
                kind = kind.members.get(tag)
            assert offset or not field.required, f"no {field.name}"
            if offset:
                stored(kind, position + offset, depth)

    def stored(kind, position, depth):
        match kind:
            case struct.Struct():
                number(kind.format, position)
            case layout.Enum():
                assert number(kind.storage.format, position) < len(kind.items)
            case layout.Table():
                table(kind, follow(position), depth + 1)
            case layout.Text():
                text = items(position, 1)
                buffer[text.start : text.stop].decode()
                assert buffer[text.stop] == 0
            case layout.Data():
                items(position, kind.dtype.itemsize)
            case layout.Vector():
                for at in items(position, 4):
                    stored(kind.element, at, depth)

    stored(schema.MODEL, 0, 0)


def describe(data):
    """Every field of a file, as the generated schema reads it, with names in place of ids."""
    model, tensors = decode_upstream(data)

    def fields(item):
        if isinstance(item, upstream.GraphT):
            return graph(item)
        if isinstance(item, np.ndarray | list):
            return [fields(element) for element in item]
        return {k: fields(v) for k, v in vars(item).items()} if hasattr(item, "__dict__") else item

    def constant(node):
        dtype = ("<i4", "<f4", "i1", "u1")[node.dtype]
        if node.dataOffset is None:
            elements = np.asarray(node.data.data, dtype)
        else:
            assert node.dataOffset % 64 == 0
            elements = np.frombuffer(tensors, dtype, int(np.prod(node.shape)), node.dataOffset)
        return dtype, list(node.shape), node.dataType, elements.tobytes()

    def graph(item):
        def edge(index, whole=False):
            if index < 0:
                return None
            node = item.nodes[index]
            if isinstance(node.data, upstream.ConstantNodeT):
                return constant(node.data)
            # Only the main graph's interface is declared. Other types are each writer's inference.
            return (node.name, fields(node.data)) if whole and item is model.graph else node.name

        def edges(ids, below):
            assert all(index < below for index in ids), "an operator must follow its values"
            names = [edge(index) for index in ids]
            while names and names[-1] is None:
                names.pop()
            return names

        operators = [
            {
                "name": node.name,
                "type": node.data.type,
                "attributes": (node.data.attrsType, fields(node.data.attrs)),
                "inputs": edges(node.data.inputs, index),
                "outputs": edges(node.data.outputs, index),
            }
            for index, node in enumerate(item.nodes)
            if isinstance(node.data, upstream.OperatorNodeT)
        ]
        captures = [] if item.captures is None else [edge(index) for index in item.captures]
        return {
            "operators": operators,
            "inputs": [edge(index, whole=True) for index in item.inputs],
            "outputs": [edge(index, whole=True) for index in item.outputs],
            # rten-convert also lists a subgraph's own constants.
            "captures": sorted(name for name in captures if isinstance(name, bytes | str) and name),
        }

    return fields(model)


def edited(path, edit):
    """The bytes of a version 2 file, once `edit` has changed the generated schema's objects."""
    model, tensors = decode_upstream(path.read_bytes())
    edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder))
    tables = bytes(builder.Output())
    section = -(-(32 + len(tables)) // 64) * 64
    header = struct.pack("<4sIQQQ", b"RTEN", 2, 32, len(tables), section)
    return (header + tables).ljust(section, b"\0") + tensors


def named(graph, name):
    """The first node of that name in a graph of the generated schema."""
    return next(node for node in graph.nodes if node.name == name.encode())
