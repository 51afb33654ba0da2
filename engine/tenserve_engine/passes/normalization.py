"""Finds LayerNorm, RMSNorm and GroupNorm, whole or spelled out, and makes each one node."""

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Value
from tenserve_engine.passes.patterns import Pattern, fused, microsoft, ops
from tenserve_engine.passes.queries import along_axis, input_of, is_float32, number, producer_of
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_NOT_BY_ROW = Decline("a norm needs float32, and a constant scale and bias along its last axis")


def _mean(x: Pattern, name: str) -> Pattern:
    return ops.any_of("ReduceMean", "GlobalAveragePool")(x).named(name)


def _deviation(x: Pattern) -> Pattern:
    square = ops.Mul(x, x) | ops.Pow(x, Pattern(name="power"))
    return ops.Sqrt(ops.Add(_mean(square, "variance"), Pattern(name="epsilon")))


def _inverse(x: Pattern) -> Pattern:
    return ops.Reciprocal(x) | ops.Div(Pattern(name="one"), x)


def _reduced_axis(edit: Editor, mean: Value) -> int | None:
    """The one axis that a mean runs over, if it keeps it."""
    rank, axes = mean.rank, edit.axes(mean)
    if producer_of(mean).op_type == "GlobalAveragePool":
        return 2 if rank == 3 else None
    if not rank or axes is None or len(axes) != 1 or not edit.attributes(mean)["keepdims"]:
        return None
    return axes[0] % rank if -rank <= axes[0] < rank else None


def _normalized(
    edit: Editor,
    x: Value,
    variance: Value,
    epsilon: Value,
    mean: Value | None = None,
    power: Value | None = None,
    one: Value | None = None,
) -> Value | Decline | None:
    squares = power is None or (power.constant is not None and power.constant.tolist() in (2, [2]))
    if not squares:
        return None
    if not x.rank or not is_float32(x):
        return Decline("a norm needs a float32 input of known rank")
    axis, offset = _reduced_axis(edit, variance), number(epsilon, x)
    if axis is None or (mean and _reduced_axis(edit, mean) != axis):
        return Decline("a norm needs means that run over one and the same axis, and keep it")
    if offset is None:
        return Decline("a norm needs an epsilon that is one constant")
    if one and number(one, x) != 1:
        return None
    if axis == x.rank - 1:
        return edit.fuse("Normalize", x, epsilon=offset, centered=mean is not None)
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    rows = edit.add("Transpose", x, perm=tuple(order))
    rows = edit.fuse("Normalize", rows, epsilon=offset, centered=mean is not None)
    return edit.add("Transpose", rows, perm=tuple(map(order.index, range(x.rank))))


def _divided_by_deviation(x: Pattern) -> Pattern:
    deviation = _deviation(x)
    return ops.Div(x, deviation) | ops.Mul(x, _inverse(deviation))


def _layer_norm(x: Pattern) -> Pattern:
    return _divided_by_deviation(ops.Sub(x, _mean(x, "mean")))


spelled_layer_norm = rule(_layer_norm)(_normalized)
spelled_rms_norm = rule(_divided_by_deviation)(_normalized)


def _keras_layer_norm(x: Pattern, scale: Pattern, bias: Pattern) -> Pattern:
    mean = _mean(x, "mean")
    factor = ops.Mul(_inverse(_deviation(ops.Sub(x, mean))), scale)
    return ops.Add(ops.Mul(x, factor), ops.Sub(bias, ops.Mul(mean, factor)))


@rule(_keras_layer_norm)
def keras_layer_norm(edit: Editor, scale: Value, bias: Value, **parts: Value) -> Replacement:
    rows = _normalized(edit, **parts)
    return _affine(edit, rows, scale, bias) if isinstance(rows, Value) else rows


def _affine(edit: Editor, rows: Value, scale: Value, bias: Value | None) -> Value:
    scaled = edit.add("Mul", rows, scale)
    return edit.add("Add", scaled, bias) if bias else scaled


def _fits_rows(x: Value, *parameters: Value | None) -> bool:
    return is_float32(x) and all(p is None or along_axis(p, x, -1) is not None for p in parameters)


_whole = ops.any_of("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_skipping = microsoft.any_of("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


@rule(lambda x, scale: _whole(x, scale))
def whole_norm(edit: Editor, x: Value, scale: Value) -> Replacement:
    result = edit.result
    attributes, bias = edit.attributes(result), input_of(result, 2)
    if not x.rank or attributes["axis"] not in (-1, x.rank - 1):
        return Decline("a norm must run over the last axis alone, of an input of known rank")
    if not _fits_rows(x, scale, bias):
        return _NOT_BY_ROW
    centered = edit.root.op_type == "LayerNormalization"
    rows = edit.fuse("Normalize", x, epsilon=attributes["epsilon"], centered=centered)
    return _affine(edit, rows, scale, bias)


@rule(lambda x, skip, scale: _skipping(x, skip, scale))
def norm_with_skip(edit: Editor, x: Value, skip: Value, scale: Value) -> Replacement:
    result, centered = edit.result, edit.root.op_type == "SkipLayerNormalization"
    bias = input_of(result, 3) if centered else None
    input_bias = input_of(result, 4 if centered else 3)
    if not _fits_rows(x, scale, bias, input_bias):
        return _NOT_BY_ROW
    total = edit.add("Add", edit.add("Add", x, input_bias) if input_bias else x, skip)
    rows = edit.fuse(
        "Normalize", total, epsilon=edit.attributes(result)["epsilon"], centered=centered
    )
    return [_affine(edit, rows, scale, bias), None, None, total]


@rule(lambda x, constant: ops.any_of("Mul", "Add")(fused.Normalize(x).named("rows"), constant))
def absorb_affine(edit: Editor, x: Value, rows: Value, constant: Value) -> Replacement:
    vector = along_axis(constant, rows, -1)
    scale, bias = input_of(rows, 1), input_of(rows, 2)
    is_scale = edit.root.op_type == "Mul"
    if vector is None or bias or (is_scale and scale):
        return None
    parameters = (Value.of(vector), None) if is_scale else (scale, Value.of(vector))
    return edit.fuse("Normalize", x, *parameters, **edit.attributes(rows))


def _group_norm(x: Pattern, scale: Pattern, bias: Pattern) -> Pattern:
    return ops.Reshape(ops.InstanceNormalization(ops.Reshape(x), scale, bias).named("grouped"))


@rule(_group_norm)
def spelled_group_norm(
    edit: Editor, x: Value, scale: Value, bias: Value, grouped: Value
) -> Replacement:
    """GroupNorm as InstanceNorm between reshapes, which would copy channels-last memory twice."""
    if not x.shape or x.shape != edit.result.shape or not is_float32(x, scale, bias):
        return Decline(
            "a group norm needs float32, and its result reshaped back to the input's shape"
        )
    if not grouped.shape or grouped.shape[0] != x.shape[0]:
        return None
    channels, groups = x.shape[1], grouped.shape[1]
    if not isinstance(channels, int) or not isinstance(groups, int) or channels % groups:
        return Decline("a group norm needs a fixed number of channels that its groups divide")
    parameters = []
    for parameter in scale, bias:
        if parameter.constant is None or parameter.shape != (groups,):
            return Decline("a group norm needs a constant scale and bias for each group")
        parameters.append(Value.of(parameter.constant.repeat(channels // groups)))
    epsilon = edit.attributes(grouped)["epsilon"]
    return edit.add("GroupNormalization", x, *parameters, num_groups=groups, epsilon=epsilon)


def _after_group_norm(x: Pattern, scale: Pattern, bias: Pattern, constant: Pattern) -> Pattern:
    normalized = ops.GroupNormalization(x, scale, bias).named("normalized")
    return ops.any_of("Mul", "Add")(normalized, constant)


@rule(_after_group_norm)
def absorb_channel_affine(
    edit: Editor, x: Value, scale: Value, bias: Value, normalized: Value, constant: Value
) -> Replacement:
    vector, node = along_axis(constant, normalized, 1), producer_of(normalized)
    if vector is None or scale.constant is None or bias.constant is None:
        return None
    # Before opset 21 they have an element for each group.
    if node.version < 21 or not scale.shape == bias.shape == vector.shape:
        return None
    if edit.root.op_type == "Mul":
        arrays = scale.constant * vector, bias.constant * vector
    else:
        arrays = scale.constant, bias.constant + vector
    return edit.add("GroupNormalization", x, *map(Value.of, arrays), **node.attributes)


RULES = [
    spelled_layer_norm,
    spelled_rms_norm,
    keras_layer_norm,
    whole_norm,
    norm_with_skip,
    absorb_affine,
    spelled_group_norm,
    absorb_channel_affine,
]
