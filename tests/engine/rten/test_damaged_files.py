"""A bad file gets an error that names the cause, at a bounded cost."""

import random
import struct
from contextlib import suppress

import flatbuffers
import pytest
from rten_convert import schema_generated as upstream

from tenserve_engine import EngineError, LoadError, RunOptions, load
from tests.support.rten import edited, named, rten_convert, save, sections


def put(offset, code, number):
    size = struct.calcsize(code)
    return lambda data: data[:offset] + struct.pack(code, number) + data[offset + size :]


BAD_BYTES = {
    "header is cut short": lambda data: data[:20],
    "version 3": put(4, "<I", 3),
    "version 1": put(4, "<I", 1),
    "graph at offsets 8 ": put(8, "<Q", 8),
    "graph at offsets 32 to 1844": put(16, "<Q", 2**64 - 1),
    "tensors at offsets 0 ": put(24, "<Q", 0),
    "tensors at offsets 1099511627776": put(24, "<Q", 2**40),
    "outside the": put(32, "<I", 2**31),
    "'weight' needs 96 bytes.*cut short": lambda data: data[:-1],
    "version 1 has no tensor section": lambda data: sections(data)[0],
}


@pytest.mark.parametrize("message", BAD_BYTES)
def test_bad_bytes(sample, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        load(BAD_BYTES[message](rten_convert(sample, tmp_path).read_bytes()))


def setting(node, **fields):
    return lambda model: vars(named(model.graph, node).data).update(fields)


def id_of(model, name):
    return model.graph.nodes.index(named(model.graph, name))


def reading(*names):
    return lambda model: setting("project", inputs=[id_of(model, name) for name in names])(model)


BAD_FIELDS = {
    "schema version 2": lambda model: setattr(model, "schemaVersion", 2),
    "graph of a Model table is missing": lambda model: setattr(model, "graph", None),
    "no outputs": lambda model: setattr(model.graph, "outputs", None),
    "node id 999, among the graph's outputs": lambda model: setattr(model.graph, "outputs", [999]),
    "node id 77, among the inputs of node 'project'": setting("project", inputs=[0, 77]),
    "among the inputs of node 'project'.*not that of a value": reading("x", "embed"),
    "in a cycle": reading("sum", "weight"),
    "'project'.*3 inputs": reading("x", "weight", "weight"),
    "'project'.*one element type for 'ids' and 'weight'": reading("ids", "weight"),
    "200 is not a known operator code": setting("project", type=200),
    r"'project' \(Gemm\) lacks its attributes": setting("project", type=upstream.OperatorType.Gemm),
    "9 is not a known dtype code": setting("weight", dtype=9),
    "'weight' has no element type": setting("weight", dtype=None),
    "'weight' has no data": setting("weight", dataOffset=None),
    "'weight' needs .* at offset 9223372036854775808": setting("weight", dataOffset=2**63),
    "'weight' needs 7378697": setting("weight", shape=[2**32 - 1] * 2),
    "'weight' has rank 65": setting("weight", shape=[1] * 65),
    "'weight' cannot have shape": setting("weight", shape=[0, *[2**32 - 1] * 3]),
    r"'rest' cannot have shape \[2\] with 1 elements": setting("rest", shape=[2]),
}


@pytest.mark.parametrize("message", BAD_FIELDS)
def test_bad_fields(sample, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        load(edited(rten_convert(sample, tmp_path), BAD_FIELDS[message]))


def nested_branches(levels, width):
    """Each graph holds one If many times over, and both of its branches are the next graph."""
    builder = flatbuffers.Builder()

    def table(kind, **fields):
        getattr(upstream, f"{kind}Start")(builder)
        for name, item in fields.items():
            getattr(upstream, f"{kind}Add{name}")(builder, item)
        return builder.EndObject()

    graph = table("Graph")
    for _ in range(levels):
        branches = table(
            "IfAttrs", ThenBranch=graph, ElseBranch=graph if width > 1 else table("Graph")
        )
        kinds = {"Type": upstream.OperatorType.If, "AttrsType": upstream.OperatorAttrs.IfAttrs}
        node = table("Node", Data=table("OperatorNode", Attrs=branches, **kinds), DataType=1)
        upstream.GraphStartNodesVector(builder, width)
        for _ in range(width):
            builder.PrependUOffsetTRelative(node)
        graph = table("Graph", Nodes=builder.EndVector())
    builder.Finish(table("Model", SchemaVersion=1, Graph=graph))
    return bytes(builder.Output())


@pytest.mark.parametrize(
    ("levels", "width", "message"), [(12, 10, "far larger than itself"), (2000, 1, "nested")]
)
def test_a_small_file_cannot_describe_a_vast_graph(levels, width, message):
    with pytest.raises(LoadError, match=message):
        load(nested_branches(levels, width))


def mutated(data, rng):
    damaged = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(damaged) - 4)
        if rng.random() < 0.7:
            damaged[at] = rng.choice([0, 1, 2, 3, 255, rng.randrange(40), rng.randrange(256)])
        else:
            word = rng.choice([0, 1, 2**31 - 1, 2**31, 2**32 - 1, rng.randrange(len(data))])
            struct.pack_into("<I", damaged, at - at % 4, word)
    return bytes(damaged[: rng.randrange(len(data))] if rng.random() < 0.03 else damaged)


@pytest.mark.parametrize("version", [1, 2])
def test_mutated_files_load_or_raise_an_engine_error(sample, feeds, version, tmp_path):
    data, rng = save(sample, tmp_path, version=version).read_bytes(), random.Random(version)
    options = RunOptions(timeout=0.2, memory_limit=1 << 26)
    rounds, answered = 150, 0
    for _ in range(rounds):
        with suppress(EngineError):
            load(mutated(data, rng), kernels=False).run(feeds, options=options)
            answered += 1
    assert 0 < answered < rounds
