"""Small encoders in the forms that exporters write, and requests for them."""

import numpy as np

from tests.support.oracle import parse

WIDTH, HEADS, VOCABULARY, POSITIONS = 32, 4, 50, 300
PADDING_ID = 1

_SIZES = """
    shape = Shape(input_ids)
    length = Gather(shape, one)
    lengths = Unsqueeze(length, axis0)
    steps = Range(zero, length, one)
    seen = Cast<to = 1>(attention_mask)
"""
EMBEDDINGS = {
    "sliced": """
        places = Slice(place_ids, axis0, lengths, axis1)
        by_place = Gather(position_table, places)
    """,
    # RoBERTa and MPNet count the tokens that are not padding.
    "counted": """
        is_padding = Equal(input_ids, one)
        is_real = Not(is_padding)
        real = Cast<to = 7>(is_real)
        counts = CumSum(real, one)
        places = Mul(counts, real)
        by_place = Gather(position_table, places)
    """,
    "ranged": "by_place = Gather(position_table, steps)",
}
_ADDED_MASK = """
    unseen = Sub(unit, seen)
    penalty = Mul(unseen, minus_much)
    key_mask = Unsqueeze(penalty, axes12)
"""
MASKS = {
    "none": "",
    "added": _ADDED_MASK + "mask = Identity(key_mask)",
    "expanded": """
        rows = Slice(shape, axis0, axis1)
        full = Concat<axis = 0>(rows, axis1, lengths, lengths)
        lifted = Unsqueeze(attention_mask, axes12)
        spread = Expand(lifted, full)
        floats = Cast<to = 1>(spread)
        inverted = Sub(unit, floats)
        hidden = Cast<to = 9>(inverted)
        mask = Where(hidden, lowest, inverted)
    """,
    "relative": _ADDED_MASK
    + """
        column = Unsqueeze(steps, axis1)
        distance = Sub(steps, column)
        buckets = Clip(distance, minus_three, three)
        by_distance = Gather(bias_table, buckets)
        bias = Transpose<perm = [2, 0, 1]>(by_distance)
        mask = Add(bias, key_mask)
    """,
    # One mask for all rows, of lower rank than the scores.
    "causal": """
        column = Unsqueeze(steps, axis1)
        later = Greater(steps, column)
        mask = Where(later, lowest, nought)
    """,
}
HEAD_FORMS = {
    "states": "y = Identity(states)",
    "tagger": "y = MatMul(states, head)",
    "classifier": """
        first = Gather<axis = 1>(states, zero)
        pooled = Tanh(first)
        y = MatMul(pooled, head)
    """,
    "mean": """
        weights = Unsqueeze(seen, axis2)
        weighted = Mul(states, weights)
        total = ReduceSum<keepdims = 0>(weighted, axis1)
        count = ReduceSum<keepdims = 0>(weights, axis1)
        mean = Div(total, count)
        y = LpNormalization(mean)
    """,
}


def _dense(x, y, weight, quantized):
    if not quantized:
        return f"{y} = MatMul({x}, {weight})\n"
    return f"""
        {y}_levels, {y}_step, {y}_zero = DynamicQuantizeLinear({x})
        {y}_sums = MatMulInteger({y}_levels, {weight}, {y}_zero)
        {y}_floats = Cast<to = 1>({y}_sums)
        {y}_scale = Mul({y}_step, weight_step)
        {y} = Mul({y}_floats, {y}_scale)
    """


def _product(a, b, y, quantized):
    if not quantized:
        return f"{y} = MatMul({a}, {b})"
    return f"""
        {a}_bytes, {a}_unit, {a}_middle = DynamicQuantizeLinear({a})
        {b}_bytes, {b}_unit, {b}_middle = DynamicQuantizeLinear({b})
        {y}_sums = MatMulInteger({a}_bytes, {b}_bytes, {a}_middle, {b}_middle)
        {y}_floats = Cast<to = 1>({y}_sums)
        {y}_scale = Mul({a}_unit, {b}_unit)
        {y} = Mul({y}_floats, {y}_scale)
    """


def _attention(form, mask, n):
    if form == "vendor":
        attributes = f"num_heads = {HEADS}, unidirectional = {int(mask == 'causal')}"
        return f"""mixed{n} = com.microsoft.MultiHeadAttention<{attributes}>(
            q{n}, k{n}, v{n}, "", narrow_mask)\n"""
    if form == "standard":
        return f"""mixed{n} = Attention<q_num_heads = {HEADS}, kv_num_heads = {HEADS}>(
            q{n}, k{n}, v{n}, mask)\n"""
    orders = {"q": "0, 2, 1, 3", "k": "0, 2, 3, 1", "v": "0, 2, 1, 3"}
    text = "".join(
        f"{x}s{n} = Reshape({x}{n}, in_heads) {x}h{n} = Transpose<perm = [{order}]>({x}s{n})\n"
        for x, order in orders.items()
    )
    # Attention with capped scores is not one that the engine fuses.
    scaling = f"Tanh(raw{n})" if form == "capped" else f"Mul(raw{n}, half)"
    masking = f"Identity(scaled{n})" if mask == "none" else f"Add(scaled{n}, mask)"
    return f"""{text}
        {_product(f"qh{n}", f"kh{n}", f"raw{n}", form == "quantized")}
        scaled{n} = {scaling}
        scores{n} = {masking}
        shares{n} = Softmax(scores{n})
        {_product(f"shares{n}", f"vh{n}", f"by_head{n}", form == "quantized")}
        by_token{n} = Transpose<perm = [0, 2, 1, 3]>(by_head{n})
        mixed{n} = Reshape(by_token{n}, merged)
    """


def encoder(
    embedding="sliced", mask="added", attention="plain", head="states", *, quantized=False, rows="b"
):
    """Two layers. `rows` is the first dimension of the inputs: a name, or a fixed size."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def matrix():
        if quantized:
            return rng.integers(-64, 64, (WIDTH, WIDTH), np.int8)
        return normal(WIDTH, WIDTH) / 5

    body = f"""{_SIZES} {EMBEDDINGS[embedding]} {MASKS[mask]}
        narrow_mask = Cast<to = 6>(attention_mask)
        by_word = Gather(word_table, input_ids)
        x0 = Add(by_word, by_place)
    """
    weights = {}
    for n in range(2):
        weights |= {f"w{x}{n}": matrix() for x in "qkvo"}
        body += "".join(_dense(f"x{n}", f"{x}{n}", f"w{x}{n}", quantized) for x in "qkv")
        body += _attention(attention, mask, n) + _dense(f"mixed{n}", f"o{n}", f"wo{n}", quantized)
        body += f"sum{n} = Add(o{n}, x{n}) x{n + 1} = LayerNormalization(sum{n}, gain)\n"
    integers = {"zero": 0, "one": 1, "three": 3, "minus_three": -3, "axes12": [1, 2]}
    integers |= {"axis0": [0], "axis1": [1], "axis2": [2], "place_ids": [range(POSITIONS)]}
    integers |= {"in_heads": [0, 0, HEADS, WIDTH // HEADS], "merged": [0, 0, WIDTH]}
    floats = {"nought": 0, "unit": 1, "half": 0.5, "minus_much": -1e4, "lowest": -3e38}
    weights |= {name: np.array(x, np.int64) for name, x in integers.items()}
    weights |= {name: np.array(x, np.float32) for name, x in floats.items()}
    return parse(
        f"""g (int64[{rows}, s] input_ids, int64[{rows}, s] attention_mask) => (y) {{
            {body} states = Identity(x2) {HEAD_FORMS[head]} }}""",
        23,
        {"com.microsoft": 1},
        word_table=normal(VOCABULARY, WIDTH),
        position_table=normal(POSITIONS, WIDTH),
        bias_table=normal(7, HEADS),
        head=normal(WIDTH, 3),
        gain=normal(WIDTH),
        weight_step=np.array(0.005, np.float32),
        **weights,
    )


def request_of(rows, length, rng, vocabulary=VOCABULARY, names=()):
    """Each row but the first ends in padding, if it is long enough. `names` get zeros."""
    ids = rng.integers(2, vocabulary, (rows, length))
    real = np.arange(length) < np.maximum(length - np.arange(rows), 1)[:, None]
    feeds = {"input_ids": np.where(real, ids, PADDING_ID), "attention_mask": real.astype(np.int64)}
    return {name: np.zeros_like(ids) for name in names} | feeds
