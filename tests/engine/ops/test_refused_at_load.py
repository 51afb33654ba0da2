"""What no request could mend is refused when the model is loaded, with the way out."""

import pytest
from onnx import defs

from tenserve_engine import LoadError, UnsupportedOperators, load
from tenserve_engine.ops import BUILT_IN
from tenserve_engine.ops.contracts import contract_of
from tenserve_engine.ops.registry import FUSED
from tests.support.arrays import ints, normal
from tests.support.oracle import case, microsoft, parse

X, IMAGE = normal(2, 3), normal(1, 4, 2, 2)
EXPERTS = [X, normal(2, 2), normal(2, 4, 3), None, normal(2, 3, 4)]
QUANTIZED_EXPERTS = [*EXPERTS[:3], X, None, EXPERTS[4], X]

REFUSALS = {
    "mode is 'symmetric'; use one of": case("Pad", [X, ints(0, 0, 0, 0)], mode="symmetric"),
    "padding_mode is 'wrap'": case("GridSample", [IMAGE, IMAGE], padding_mode="wrap"),
    "reduction is 'sub'": case("ScatterND", [X, ints([0]), X], reduction="sub"),
    "p is 3": case("LpNormalization", [X], p=3),
    "blocksize is 0; it must be at least 1": case("DepthToSpace", [IMAGE], blocksize=0),
    "left_window_size is -2": case("Attention", [IMAGE] * 3, 25, left_window_size=-2),
    "export the model for inference": case("BatchNormalization", [IMAGE, *normal(4, 4)], 9, 5),
    "give either bits": case("Pack", [ints(1, dtype="uint8")], 29),
    "norm is 'L3'": case("Normalizer", [X], 1, domain="ai.onnx.ml", norm="L3"),
    r"border is \[1, 1\]": case("Crop", [IMAGE], 7, border=[1, 1]),
    "use_sparse_mixer is 1": microsoft("MoE", EXPERTS, use_sparse_mixer=1),
    "quant_type is 'fp4'": microsoft("QMoE", QUANTIZED_EXPERTS, quant_type="fp4"),
    "packed for a GPU": microsoft("QMoE", QUANTIZED_EXPERTS, weights_prepacked=1),
    "state_window is 2": microsoft("CausalConvWithState", [X, X], state_window=2),
    r"strides is \[1\]": case("MaxPool", [IMAGE], kernel_shape=[2, 2], strides=[1]),
    r"perm \[0, 0\]": case("Transpose", [X], perm=[0, 0]),
    "99 is not the number of an element type": case("Cast", [X], to=99),
    "alpha must not be 0": case("Celu", [X], alpha=0.0),
    "not an equation": case("Einsum", [X], equation="i1->"),
    "both given": case("Split", [X, ints(1, 1)], outputs=2, num_outputs=2),
    "num_outputs is 3": case("Split", [X], outputs=2, num_outputs=3),
    r"is \(0, 0\)": case("ReverseSequence", [X, ints(1, 1)], batch_axis=0),
    "give a height and a width": case("MaxRoiPool", [IMAGE, X], pooled_shape=[2]),
    "it has 3 outputs, but the most it can have is 2": microsoft(
        "CausalConvWithState", [X, X], outputs=3
    ),
    "do_rotary needs cos_cache": microsoft(
        "GroupQueryAttention",
        [X, X, X, None, None, ints(0), ints(1)],
        num_heads=1,
        kv_num_heads=1,
        do_rotary=1,
    ),
}


@pytest.mark.parametrize(("message", "bad"), REFUSALS.items(), ids=list(REFUSALS))
def test_an_attribute_that_cannot_run(message, bad):
    with pytest.raises(LoadError, match=f"{bad.op_type}.*{message}"):
        load(bad.model)


# Any text is valid in these.
FREE_TEXT = {"delimiter", "equation"}


def test_every_function_has_its_text_attributes_checked_at_load():
    """A class checks its own, since it is built at load."""
    unchecked = set()
    for operator in BUILT_IN:
        if operator.domain != FUSED and not isinstance(operator.function, type):
            contract = contract_of(operator, operator.until or defs.onnx_opset_version())
            texts = {name for name, types in contract.attributes.items() if types == {"STRING"}}
            unchecked |= {
                (operator.name, name) for name in texts - FREE_TEXT - contract.value_checks.keys()
            }
    assert not unchecked


@pytest.mark.parametrize(
    ("operator", "remedy"),
    [
        ("com.microsoft.nchwc.ReorderInput", "ORT_ENABLE_EXTENDED"),
        ("com.microsoft.BeamSearch", "without its search loop"),
        ("com.microsoft.WhisperBeamSearch", "without its search loop"),
        ("com.microsoft.GatedDeltaNet", "without the options"),
    ],
)
def test_an_operator_that_another_export_avoids(operator, remedy):
    domains = {operator.rpartition(".")[0]: 1}
    with pytest.raises(UnsupportedOperators, match=f"{operator}; .*{remedy}") as refusal:
        load(parse(f"g (float[2] x) => (y) {{ y = {operator}(x) }}", domains=domains))
    assert refusal.value.operators == (operator,)
