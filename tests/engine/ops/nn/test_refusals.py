"""Bad operands and attributes are refused with their cause, where numpy might have gone on."""

import sys

import numpy as np
import pytest

from tenserve_engine import EngineError, LoadError, RunOptions, load
from tests.support.arrays import floats, ints, normal, scalar
from tests.support.oracle import case, in_every_mode, microsoft

IMAGE, FILTERS = normal(1, 2, 4, 4), normal(3, 2, 3, 3)
SEQUENCE = [normal(3, 1, 2), normal(1, 8, 2), normal(1, 8, 2)]
HEADS = list(normal(3, 1, 2, 3, 4))
DECODER = [*normal(3, 1, 1, 8), *normal(2, 1, 1, 2, 8)]
BYTES = np.zeros((2, 16), np.uint8)


def int32(*elements):
    return ints(*elements, dtype=np.int32)


REFUSALS = {
    "2 channels does not fit a weight": case("Conv", [IMAGE, normal(3, 1, 3, 3)]),
    r"size \[2, 2\] is too small for a window of \[3, 3\]": case(
        "Conv", [normal(1, 2, 2, 2), FILTERS]
    ),
    r"the bias has shape \[1\]; it must be \[3\]": case("Conv", [IMAGE, FILTERS, normal(1)]),
    r"kernel_shape is \[2, 2\] but": case("Conv", [IMAGE, FILTERS], kernel_shape=[2, 2]),
    r"strides is \[0, 1\]": case("Conv", [IMAGE, FILTERS], strides=[0, 1]),
    r"pads is \[1, 1\]; this input needs 4": case("Conv", [IMAGE, FILTERS], pads=[1, 1]),
    "auto_pad is 'SAME'": case("MaxPool", [IMAGE], kernel_shape=[2, 2], auto_pad="SAME"),
    "does not fit 2 spatial axes": case("AveragePool", [IMAGE], kernel_shape=[2]),
    "gives an output of": case("ConvTranspose", [normal(1, 3, 1, 1), FILTERS], pads=[2] * 4),
    "indices holds -1": case("MaxUnpool", [normal(1, 1, 1), ints([[-1]])], kernel_shape=[2]),
    "axis 4 is outside": case("Softmax", [IMAGE], axis=4),
    r"the scale has shape \[3, 1, 1, 4\]": case("LayerNormalization", [IMAGE, normal(3, 1, 1, 4)]),
    r"the mean has shape \[1\]": case(
        "BatchNormalization", [IMAGE, *normal(2, 2), normal(1), normal(2)]
    ),
    "export the model for inference": case("BatchNormalization", [IMAGE, *normal(4, 2)], 9, 5),
    "2 channels do not divide into 3": case(
        "GroupNormalization", [IMAGE, *normal(2, 2)], num_groups=3
    ),
    "exactly one of scales and sizes": case("Resize", [normal(2), None, floats(2), ints(4)]),
    "a scale of -1.0": case("Resize", [normal(2), None, floats(-1)]),
    r"cannot be resized to \[-3\]": case("Resize", [normal(2), None, None, ints(-3)]),
    "mode is 'area'": case("Resize", [normal(2), None, floats(2)], mode="area"),
    "the grid has shape": case("GridSample", [IMAGE, normal(2, 3, 3, 2)]),
    "the batch index holds -1": case("RoiAlign", [IMAGE, normal(1, 4), ints(-1)]),
    "rois holds NaN": case("RoiAlign", [IMAGE, floats([0, 0, np.nan, 1]), ints(0)]),
    "iou_threshold is 2.0": case(
        "NonMaxSuppression", [normal(1, 2, 4), normal(1, 1, 2), ints(1), floats(2)]
    ),
    "sequence_lens holds 4": case("LSTM", [*SEQUENCE, None, int32(4)], hidden_size=2),
    r"the initial state has shape \[1, 2, 2\]": case(
        "LSTM", [*SEQUENCE, None, None, normal(1, 2, 2)], hidden_size=2
    ),
    "the activation is 'swirl'": case("LSTM", SEQUENCE, hidden_size=2, activations=["Swirl"] * 3),
    r"the scale has shape \[4\]; it must be \[2\]": case("QuantizeLinear", [IMAGE, normal(4)]),
    "cannot multiply shapes": case("MatMulInteger", [BYTES, BYTES]),
    "format is 'gguf:iq1_s'": case(
        "DequantizePacked", [BYTES[0]], 29, format="gguf:iq1_s", shape=[256]
    ),
    "the input holds 9": case("Pack", [ints(9, dtype=np.uint8)], 29, bits=3),
    r"the mask has shape \[2, 1, 3, 3\]": case("Attention", [*HEADS, normal(2, 1, 3, 3)], 23),
    "must be given together": case("Attention", [*HEADS, None, HEADS[0]], 23),
    "the position holds -1": case(
        "RotaryEmbedding", [HEADS[0], *normal(2, 5, 2), ints([0, 1, -1])], 23
    ),
    "shorter than a frame of 8": case("STFT", [normal(1, 5, 1), scalar(1), normal(8)]),
    "no one-sided spectrum": case("DFT", [normal(1, 4, 2)], onesided=1),
    "the target holds -1": case("NegativeLogLikelihoodLoss", [normal(1, 3), ints(-1)]),
    "counts 5 earlier tokens, but the past holds 2": microsoft(
        "GroupQueryAttention", [*DECODER, int32(5), int32(6)], num_heads=1, kv_num_heads=1
    ),
    "sliding key-value cache is not supported without local_window_size": microsoft(
        "GroupQueryAttention",
        [*DECODER, int32(2), int32(3)],
        num_heads=1,
        kv_num_heads=1,
        sliding_window_cache=1,
    ),
    r"the mask has shape \[1, 2\]": microsoft(
        "MultiHeadAttention", [*normal(3, 1, 3, 4), None, int32([1, 1])], num_heads=2
    ),
    "input_ids holds 5": microsoft(
        "EmbedLayerNormalization",
        [int32([5]), None, *normal(2, 5, 4), None, *normal(2, 4)],
        outputs=2,
    ),
    "scales has 3 values": microsoft(
        "MatMulNBits", [normal(1, 32), BYTES, normal(3)], K=32, N=2, block_size=32
    ),
}


@in_every_mode
@pytest.mark.parametrize(("message", "bad"), REFUSALS.items(), ids=list(REFUSALS))
def test_refusal_names_the_node_and_the_cause(message, bad, mode):
    with pytest.raises(EngineError, match=f"{bad.op_type}.*{message}"):
        load(bad.model, **mode).run(bad.feeds)


GREEDY = {
    "padding": case("Conv", [IMAGE, FILTERS], pads=[10**5] * 4, strides=[10**5] * 2),
    "samples": case("RoiAlign", [IMAGE, floats([0, 0, 1e12, 1e12]), ints(0)]),
    "scores": case("Attention", [normal(1, 1, 64, 1), *normal(2, 1, 1, 50000, 1)], 23),
    "cache": microsoft(
        "GroupQueryAttention", [*DECODER, int32(2), int32(2**30)], num_heads=1, kv_num_heads=1
    ),
}


@pytest.mark.parametrize("greedy", GREEDY.values(), ids=GREEDY)
def test_temporaries_count_against_the_memory_limit(greedy):
    with pytest.raises(EngineError, match="memory limit"):
        load(greedy.model, kernels=False).run(greedy.feeds, options=RunOptions(memory_limit=2**22))


def test_decoding_images_without_pillow_is_refused_at_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(LoadError, match="pip install pillow"):
        load(case("ImageDecoder", [BYTES[0]]).model)
