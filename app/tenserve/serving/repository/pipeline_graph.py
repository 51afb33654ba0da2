"""A pipeline as a graph with a node for each step, so that it can be looked at like any model."""

from typing import Any, NoReturn

from onnx import TensorProto, helper

from tenserve.serving.pipelines import Pipeline
from tenserve_engine import EngineError, Model, ValueSpec, load

_DOMAIN = "pipeline"


def pipeline_graph(pipeline: Pipeline) -> Model:
    """A model that has the pipeline's signature, nodes and examples. It is never run."""
    nodes = [
        helper.make_node(
            "Step",
            list((step := pipeline.steps[index]).inputs.values()),
            list(step.outputs.values()),
            pipeline.label(index),
            domain=_DOMAIN,
            model=step.model,
        )
        for index in pipeline.order
    ]
    values = {
        name: helper.make_value_info(name, _type_of(spec)) for name, spec in pipeline.types.items()
    }
    inputs, outputs = (
        [values.pop(n) for n in names] for names in (pipeline.inputs, pipeline.outputs)
    )
    graph = helper.make_graph(nodes, "pipeline", inputs, outputs, value_info=list(values.values()))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, producer_name="tenserve")
    return load(model.SerializeToString(), custom_ops={"Step": _refuse}, kernels=False)


def _type_of(spec: ValueSpec) -> Any:
    code = (
        TensorProto.UNDEFINED if spec.dtype is None else helper.np_dtype_to_tensor_dtype(spec.dtype)
    )
    if spec.element is None:
        return helper.make_tensor_type_proto(code, spec.shape)
    element = _type_of(spec.element)
    if spec.kind == "map":
        return helper.make_map_type_proto(code, element)
    is_sequence = spec.kind == "sequence"
    return (helper.make_sequence_type_proto if is_sequence else helper.make_optional_type_proto)(
        element
    )


def _refuse(*inputs: Any, model: str) -> NoReturn:
    raise EngineError("a pipeline's steps are run by the server")
