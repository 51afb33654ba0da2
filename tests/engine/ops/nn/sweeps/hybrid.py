"""Mixtures of experts, and the layers of decoders that mix attention with recurrence."""

import numpy as np

from tests.engine.ops.nn.sweeps.dice import sweep
from tests.support.oracle import microsoft

EXPERTS = 4


def _routing(d, hidden):
    """The input and its scores, the attributes, and how many times wider fc1 is."""
    tokens = d.pick((5,), (2, 3))
    activation = d.pick("swiglu", "swiglu", "relu", "gelu", "silu", "identity")
    attributes = {
        "k": d.randint(1, 3),
        "normalize_routing_weights": d.flip(),
        "activation_type": activation,
    }
    if activation == "swiglu":
        attributes |= {
            "swiglu_fusion": 1,
            "activation_alpha": d.maybe(1.702),
            "activation_beta": d.maybe(1.0),
            "swiglu_limit": d.maybe(0.7),
        }
    inputs = [d.normal(*tokens, hidden), d.normal(np.prod(tokens), EXPERTS)]
    return inputs, attributes, 1 + (activation == "swiglu")


@sweep
def mixture_of_experts(d):
    hidden, inner = d.pick((8, 6), (4, 12), (8, 8))
    inputs, attributes, fused = _routing(d, hidden)
    for outputs, depth in (fused * inner, hidden), (hidden, inner):
        inputs += [d.normal(EXPERTS, outputs, depth) / 3, d.maybe(d.normal(EXPERTS, outputs))]
    return microsoft("MoE", inputs, **attributes)


@sweep
def quantized_mixture_of_experts(d):
    hidden, inner = d.pick((32, 64), (96, 32), (64, 64))
    inputs, attributes, fused = _routing(d, hidden)
    # ONNX Runtime only approximates 2-bit blocks.
    bits, block = d.pick((2, None), (4, None), (4, 32), (4, 32), (8, None), (8, 32))
    has_zeros, zeros = d.flip(), []
    for outputs, depth in (fused * inner, hidden), (hidden, inner):
        scales = d.scale(EXPERTS, outputs, *[depth // block] if block else [], times=16 / 2**bits)
        packed = d.quantized(np.uint8, EXPERTS, outputs, depth * bits // 8)
        inputs += [packed, scales, d.maybe(d.normal(EXPERTS, outputs))]
        octets = d.quantized(np.uint8, *scales.shape[:-1], -(-scales.shape[-1] * bits // 8))
        zeros.append(octets if has_zeros else None)
    inputs += [None, None, None, *zeros, None, d.maybe(d.uniform(0.1, 1, *inputs[1].shape))]
    return microsoft("QMoE", inputs, expert_weight_bits=bits, block_size=block, **attributes)


@sweep
def contrib_causal_convolution(d):
    size, dilation, length, last = d.randint(2, 4), d.pick(1, 1, 2), d.randint(1, 5), d.flip()
    x, state = (
        d.normal(2, steps, 2, 3) if last else d.normal(2, 6, steps)
        for steps in (length, (size - 1) * dilation)
    )
    return microsoft(
        "CausalConvWithState",
        [x, d.normal(6, 1, size), d.maybe(d.normal(6)), d.maybe(state)],
        outputs=2,
        activation=d.pick(None, "silu"),
        channels_last=last,
        dilation=dilation,
        ndim=1,
        state_window=0,
    )


@sweep
def contrib_linear_attention(d):
    queries, keys, heads = d.pick((2, 2, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4), (4, 2, 4))
    rule, tokens = d.pick("linear", "gated", "delta", "gated_delta"), d.randint(1, 4)
    inputs = [d.normal(2, tokens, n) / 2 for n in (queries * 3, keys * 3, heads * 5)]
    inputs += [
        d.maybe(d.normal(2, heads, 3, 5)),
        d.uniform(-1, 0, 2, tokens, heads * d.pick(1, 3)) if "gated" in rule else None,
        d.uniform(0, 1, 2, tokens, d.pick(1, heads)) if "delta" in rule else None,
    ]
    counts = {"q_num_heads": queries, "kv_num_heads": heads}
    return microsoft(
        "LinearAttention", inputs, outputs=2, update_rule=rule, scale=d.maybe(1.0), **counts
    )


@sweep
def linear_attention_gate(d):
    b = d.maybe(d.normal(2, 3, 4))
    inputs = [d.normal(2, 3, 4) * 9, d.normal(4), d.normal(4), b]
    return microsoft("LinearAttentionGate", inputs, outputs=1 if b is None else 2)


@sweep
def gated_rms_norm(d):
    inputs = [d.normal(2, 3, 8), d.normal(d.pick(4, 8)), d.normal(2, 3, 8)]
    return microsoft("GatedRMSNorm", inputs, activation=d.maybe("sigmoid"), epsilon=d.maybe(0.1))


@sweep
def gated_add(d):
    return microsoft("GatedAdd", [*d.normal(2, 2, 3, 4), d.normal(2, 3, 1)])


@sweep
def multimodal_rotary_embedding(d):
    sections, size = d.pick([2, 2, 2], [3, 2, 1], [6, 0, 0]), d.pick(12, 16)
    x = d.pick(d.normal(2, 3, 2 * size), d.normal(2, 2, 3, size))
    return microsoft(
        "MRotaryEmbedding",
        [x, d.integers(0, 8, 3, 2, 3), *d.normal(2, 9, 6)],
        mrope_section=sections,
        mrope_layout=d.flip(),
        interleaved=d.flip(),
        num_heads=2,
        rotary_embedding_dim=12 if size > 12 else None,
        scale=d.maybe(0.5),
    )
