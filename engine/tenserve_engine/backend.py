"""The engine behind `onnx.backend`'s interface, for ONNX's own tools and test runner."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from tenserve_engine.errors import InputError, LoadError
from tenserve_engine.model import Model, load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._input_names = [spec.name for spec in model.inputs]
        self._output_names = [spec.name for spec in model.outputs]
        self._outputs = base.namedtupledict("Outputs", self._output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs go by name or in order, and the outputs can be read either way."""
        results = self._model.run(_by_name(self._input_names, inputs))
        return self._outputs(*(results[name] for name in self._output_names))


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    in_order = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
    if len(in_order) != len(names):
        raise InputError(f"expected the {len(names)} inputs {list(names)}, but got {len(in_order)}")
    return dict(zip(names, in_order, strict=True))


def supports_device(device: str) -> bool:
    """The only device is the CPU."""
    return device.partition(":")[0] == "CPU"


def prepare(model: ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    """Load a model to run many times. The options are those of `tenserve_engine.load`."""
    if not supports_device(device):
        raise LoadError(f"the device must be 'CPU', not {device!r}")
    # ONNX's test runner hands a test's tolerances to the backend too.
    keywords = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
    return _PreparedModel(load(model.SerializeToString(), **keywords))


def is_compatible(model: ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether `prepare` accepts the model."""
    try:
        prepare(model, device, **options)
    except LoadError:
        return False
    return True


def run_model(
    model: ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    """Load a model and run it once."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node, by default in the newest opset. `outputs_info` is not needed."""
    feeds = _by_name([name for name in node.input if name], inputs)
    graph = helper.make_graph(
        [node],
        node.op_type,
        [helper.make_empty_tensor_value_info(name) for name in feeds],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    _, newest = defs.C.schema_version_map().get(node.domain, (1, 1))
    opset = helper.make_opsetid(node.domain, opset_version or newest)
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **options)
