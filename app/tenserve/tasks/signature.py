"""What a model's inputs and outputs show of its task."""

from tenserve_engine import Model, ValueSpec


def takes_text(model: Model) -> bool:
    return any(spec.name == "input_ids" for spec in model.inputs)


def takes_images(model: Model) -> bool:
    return len(model.inputs) == 1 and len(model.inputs[0].shape or ()) == 4


def find_output(model: Model, rank: int, *names: str) -> ValueSpec | None:
    """The first of the floating-point outputs `names` that may have this rank."""
    outputs = {spec.name: spec for spec in model.outputs if _is_float(spec, rank)}
    return next((outputs[name] for name in names if name in outputs), None)


def first_output(model: Model, rank: int) -> ValueSpec | None:
    """The first floating-point output of this rank, for exports with unusual names."""
    return next((spec for spec in model.outputs if _is_float(spec, rank) and spec.shape), None)


def width_of(spec: ValueSpec) -> int | None:
    return spec.shape[-1] if spec.shape and isinstance(spec.shape[-1], int) else None


def _is_float(spec: ValueSpec, rank: int) -> bool:
    has_rank = spec.shape is None or len(spec.shape) == rank
    return spec.kind == "tensor" and "float" in str(spec.dtype) and has_rank
