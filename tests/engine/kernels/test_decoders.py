import numpy as np
import pytest

from tests.support.arrays import ints, normal, scalar
from tests.support.oracle import Case
from tests.support.planning import assert_kernels_agree, kernels_used

WIDTH = 32


def cached_attention(batch, tokens, old, *, rotated=0, packed=False, padding=0, **attributes):
    parts = [normal(batch, tokens, heads * WIDTH) for heads in (6, 2, 2)]
    if packed:
        parts = [np.concatenate(parts, 2), None, None]
    last = np.full(batch, old + tokens - 1, np.int32)
    last[-1] -= padding
    inputs = [*parts, *normal(2, batch, 2, old, WIDTH), last, scalar(old + tokens, np.int32)]
    inputs += list(normal(2, 200, rotated // 2)) if rotated else []
    attributes |= {"num_heads": 6, "kv_num_heads": 2, "do_rotary": int(rotated > 0)}
    tables = (7, 8) if rotated else ()
    return Case("GroupQueryAttention", inputs, attributes, 1, "com.microsoft", 3, tables)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"rotated": WIDTH, "packed": True},
        {"rotated": 16, "rotary_interleaved": 1, "scale": 0.1},
    ],
)
@pytest.mark.parametrize(
    ("batch", "tokens", "old"), [(1, 1, 0), (2, 70, 0), (3, 1, 45), (1, 9, 130)]
)
def test_attention_over_a_full_cache(batch, tokens, old, form):
    case = cached_attention(batch, tokens, old, **form)
    assert "kernels.attention.native.attend" in kernels_used(case.model, case.feeds)
    assert_kernels_agree(case.model, case.feeds)


@pytest.mark.parametrize("unusual", [{"padding": 3}, {"local_window_size": 2}, {"softcap": 1.5}])
def test_other_attention_is_left_to_numpy(unusual):
    case = cached_attention(2, 1, 8, rotated=WIDTH, **unusual)
    assert not kernels_used(case.model, case.feeds)
    assert_kernels_agree(case.model, case.feeds)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotated", [2, 6, 20])
@pytest.mark.parametrize("shape", [(2, 3, 5, 20), (2, 5, 60)])
def test_rotation(shape, rotated, interleaved):
    x, tables = normal(*shape), list(normal(2, 9, rotated // 2))
    positions = np.random.default_rng(0).integers(0, 9, (2, 5))
    attributes = {"interleaved": interleaved, "num_heads": 3, "rotary_embedding_dim": rotated}
    for case in (
        Case("RotaryEmbedding", [x, *tables, positions], attributes, 23),
        Case("RotaryEmbedding", [x, *(table[positions] for table in tables)], attributes, 23),
        Case("RotaryEmbedding", [x, positions, *tables], attributes, 1, "com.microsoft"),
        Case("RotaryEmbedding", [x, ints(3), *tables], attributes, 1, "com.microsoft"),
    ):
        assert kernels_used(case.model, case.feeds) == {"kernels.attention.rotary_native.rotate"}
        assert_kernels_agree(case.model, case.feeds)
