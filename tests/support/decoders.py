"""Tiny seeded decoders, laid out as the exporters lay out real ones. They need no torch.

All styles of one `Decoder` have the same weights, so they compute the same function. The
tokenizer works on bytes, so most characters outside ASCII span several tokens.
"""

import json
from dataclasses import dataclass, field, replace

import numpy as np

from tests.support.oracle import onnxruntime_session, parse

VOCABULARY, WIDTH, HEADS, DEPTH, INNER = 320, 64, 4, 16, 96
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TURN = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
STYLES = ("optimum", "merged", "no-past", "genai", "standard", "multi-head", "shared-buffer")
_BLOCK = 32


@dataclass(frozen=True)
class Decoder:
    """A Llama with two layers, or with `learned` positions in place of rotary ones."""

    style: str = "optimum"
    context: int = 512
    window: int = 0
    learned: bool = False
    kv_heads: int = 2
    int4: bool = False
    seed: int = 0
    layers: int = 2
    gives_cache: bool = True
    edit: dict = field(default_factory=dict)
    """New text for the first place of each old one, to make a near miss of the graph."""

    @property
    def model(self):
        graph = _Graph(self)
        text = graph.text()
        for old, new in self.edit.items():
            assert old in text, old
            text = text.replace(old, new, 1)
        used = {name: array for name, array in graph.weights.items() if name in text}
        return parse(text, 23, {"com.microsoft": 1}, **used)

    def logits(self, tokens):
        """ONNX Runtime's, for a whole sequence at once."""
        whole = replace(self, style="no-past", edit={})
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(len(tokens))[None],
        }
        return onnxruntime_session(whole.model).run(["logits"], feeds)[0][0]

    def write(self, folder):
        """The model with its tokenizer, chat template and settings. Returns the folder."""
        folder.mkdir(parents=True, exist_ok=True)
        names = {"merged": "decoder_model_merged.onnx", "no-past": "decoder_model.onnx"}
        (folder / names.get(self.style, "model.onnx")).write_bytes(self.model)
        _tokenizer().save(str(folder / "tokenizer.json"))
        ends = {"bos_token_id": 1, "eos_token_id": END_OF_TURN}
        files = {"tokenizer_config.json": {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}}
        if self.style == "genai":
            (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
            sizes = {"context_length": self.context, "vocab_size": VOCABULARY}
            decoder = {"filename": "model.onnx", "head_size": DEPTH}
            search = {"do_sample": False, "max_length": self.context, "temperature": 1.0}
            files["genai_config.json"] = {
                "model": {"type": "llama", "decoder": decoder, **sizes, **ends},
                "search": {**search, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0},
            }
        else:
            files["tokenizer_config.json"]["chat_template"] = CHAT_TEMPLATE
            files["generation_config.json"] = ends
            sizes = {"max_position_embeddings": self.context, "vocab_size": VOCABULARY}
            files["config.json"] = {"architectures": ["LlamaForCausalLM"], **sizes, **ends}
        for name, contents in files.items():
            (folder / name).write_text(json.dumps(contents))
        return folder


def _tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [(a, b) for a in "Ġtaoinsr" for b in "etaoinsh"][: VOCABULARY - len(pieces)]
    pieces += [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


class _Graph:
    """Writes a decoder in ONNX's text syntax."""

    def __init__(self, decoder):
        self.decoder, self.style = decoder, decoder.style
        ungrouped = self.style in ("multi-head", "shared-buffer")
        assert decoder.kv_heads == HEADS or not ungrouped, "this style needs kv_heads=HEADS"
        frequencies = (10000.0 ** (-np.arange(0, DEPTH, 2) / DEPTH)).astype(np.float32)
        angles = np.arange(decoder.context, dtype=np.float32)[:, None] * frequencies
        self.weights = {
            "frequencies": frequencies,
            "cos_cache": np.cos(angles),
            "sin_cache": np.sin(angles),
            "lowest": np.finfo(np.float32).min,
            "no_bias": np.float32(0),
            "scaling": np.float32(DEPTH**-0.5),
            "the_window": np.int64(decoder.window or 2**30),
            "zero": np.int64(0),
            "one": np.int64(1),
        }
        self._normal("embedding", VOCABULARY, WIDTH)
        self._normal("places", decoder.context, WIDTH)

    def text(self):
        layers, has_past = range(self.decoder.layers), self.style != "no-past"
        kinds = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
        depth = "depth" if self.style == "genai" else DEPTH
        cache = f"float[batch, {self.decoder.kv_heads}, {{}}, {depth}]"
        inputs = ["int64[batch, tokens] input_ids", "int64[batch, total] attention_mask"]
        if self.style != "genai" or self.decoder.learned:
            inputs.append("int64[batch, tokens] position_ids")
        if has_past:
            inputs += [f'{cache.format("past")} "past_key_values.{kind}"' for kind in kinds]
        if self.style == "shared-buffer":
            inputs.append("int32[1] past_sequence_length")
        presents = [f'"present.{kind}"' for kind in kinds]
        outputs = [f"float[batch, tokens, {VOCABULARY}] logits"]
        if self.decoder.gives_cache:
            outputs += [f"{cache.format('total')} {name}" for name in presents]
        body = self._body(has_past)
        if self.style == "merged":
            inputs.append("bool[1] use_cache_branch")
            results = ", ".join(["logits", *presents])
            branches = {"then_branch": body, "else_branch": self._body(has_past=False)}
            attributes = ", ".join(
                f"{k} = {k} () => ({results}) {{{v}}}" for k, v in branches.items()
            )
            attributes = attributes.replace("logits", "own_logits").replace("present.", "own.")
            body = f"{results} = If<{attributes}>(use_cache_branch)"
        return f"decoder ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}"

    def _body(self, has_past):
        text = """
            words = Gather(embedding, input_ids)
            ids_shape = Shape(input_ids)
            mask_shape = Shape(attention_mask)
            count = Gather(ids_shape, one)
            total = Gather(mask_shape, one)
        """
        if self.decoder.learned:
            text += "placed = Gather(places, position_ids)\n x0 = Add(words, placed)\n"
        else:
            text += "x0 = Identity(words)\n"
        text += self._lengths() if self.style == "genai" else self._mask_and_angles()
        for i in range(self.decoder.layers):
            text += self._norm(f"a{i}", f"x{i}")
            for name, heads in ("q", HEADS), *((name, self.decoder.kv_heads) for name in "kv"):
                text += self._linear(f"{name}{i}", f"a{i}", WIDTH, heads * DEPTH)
            text += self._grouped(i) if self.style == "genai" else self._attention(i, has_past)
            text += self._linear(f"o{i}", f"attended{i}", WIDTH, WIDTH)
            text += f"y{i} = Add(x{i}, o{i})\n" + self._norm(f"b{i}", f"y{i}")
            text += self._linear(f"gate{i}", f"b{i}", WIDTH, INNER)
            text += self._linear(f"up{i}", f"b{i}", WIDTH, INNER)
            text += f"""
                sigmoid{i} = Sigmoid(gate{i})
                silu{i} = Mul(gate{i}, sigmoid{i})
                inner{i} = Mul(silu{i}, up{i})
            """
            text += self._linear(f"down{i}", f"inner{i}", INNER, WIDTH)
            text += f"x{i + 1} = Add(y{i}, down{i})\n"
        text += self._norm("final", f"x{self.decoder.layers}")
        text += self._linear("head", "final", WIDTH, VOCABULARY, gain=3)
        return text + "logits = Identity(head)\n"

    def _lengths(self):
        return f"""
            filled = ReduceSum<keepdims = 0>(attention_mask, {self._ints(1)})
            last = Sub(filled, one)
            last32 = Cast<to = 6>(last)
            total32 = Cast<to = 6>(total)
        """

    def _mask_and_angles(self):
        return f"""
            start = Sub(total, count)
            own = Range(start, total, one)
            rows = Unsqueeze(own, {self._ints(1)})
            columns = Range(zero, total, one)
            behind = Sub(rows, columns)
            earlier = GreaterOrEqual(behind, zero)
            near = Less(behind, the_window)
            band = And(earlier, near)
            spread = Unsqueeze(attention_mask, {self._ints(1, 2)})
            real = Cast<to = 9>(spread)
            visible = And(band, real)
            mask = Where(visible, no_bias, lowest)
            steps = Cast<to = 1>(position_ids)
            column = Unsqueeze(steps, {self._ints(1, 3)})
            half = Mul(column, frequencies)
            angles = Concat<axis = -1>(half, half)
            cos = Cos(angles)
            sin = Sin(angles)
        """

    def _grouped(self, i):
        decoder = self.decoder
        window = f", local_window_size = {decoder.window}, sliding_window_cache = 1"
        return f"""
            packed{i} = Concat<axis = 2>(q{i}, k{i}, v{i})
            attended{i}, "present.{i}.key", "present.{i}.value" = com.microsoft.GroupQueryAttention
                <num_heads = {HEADS}, kv_num_heads = {decoder.kv_heads},
                do_rotary = {int(not decoder.learned)}{window if decoder.window else ""}>
                (packed{i}, , , "past_key_values.{i}.key", "past_key_values.{i}.value",
                last32, total32{"" if decoder.learned else ", cos_cache, sin_cache"})
        """

    def _attention(self, i, has_past):
        pasts = f'"past_key_values.{i}.key", "past_key_values.{i}.value"'
        presents = f'"present.{i}.key", "present.{i}.value"'
        text = "".join(self._heads(f"{name}{i}", rotates=name != "v") for name in "qkv")
        if self.style in ("multi-head", "shared-buffer"):
            text += "".join(self._merge(f"{name}{i}_flat", f"{name}{i}_heads") for name in "qkv")
            length = ", past_sequence_length" if self.style == "shared-buffer" else ""
            return f"""{text}
                attended{i}, {presents} = com.microsoft.MultiHeadAttention<num_heads = {HEADS}>
                    (q{i}_flat, k{i}_flat, v{i}_flat, , , mask, {pasts}{length})
            """
        if self.style == "standard":
            text += f"""mixed{i}, {presents} = Attention
                (q{i}_heads, k{i}_heads, v{i}_heads, visible, {pasts})\n"""
            return text + self._merge(f"attended{i}", f"mixed{i}")
        group = HEADS // self.decoder.kv_heads
        for name, kind in (f"k{i}", "key"), (f"v{i}", "value"):
            join = f'Concat<axis = -2>("past_key_values.{i}.{kind}", ' if has_past else "Identity("
            text += f"""
                "present.{i}.{kind}" = {join}{name}_heads)
                {name}_spread = Unsqueeze("present.{i}.{kind}", {self._ints(2)})
                {name}_copies = Expand({name}_spread, {self._ints(1, 1, group, 1, 1)})
                {name}_all = Reshape({name}_copies, {self._ints(0, HEADS, -1, DEPTH)})
            """
        text += f"""
            turned{i} = Transpose<perm = [0, 1, 3, 2]>(k{i}_all)
            dots{i} = MatMul(q{i}_heads, turned{i})
            scaled{i} = Mul(dots{i}, scaling)
            masked{i} = Add(scaled{i}, mask)
            shares{i} = Softmax<axis = -1>(masked{i})
            mixed{i} = MatMul(shares{i}, v{i}_all)
        """
        return text + self._merge(f"attended{i}", f"mixed{i}")

    def _heads(self, x, rotates):
        text = f"""
            {x}_shape = Concat<axis = 0>(ids_shape, {self._ints(-1, DEPTH)})
            {x}_split = Reshape({x}, {x}_shape)
            {x}_plain = Transpose<perm = [0, 2, 1, 3]>({x}_split)
        """
        if self.decoder.learned or not rotates:
            return text + f"{x}_heads = Identity({x}_plain)\n"
        return f"""{text}
            {x}_low, {x}_high = Split<axis = -1, num_outputs = 2>({x}_plain)
            {x}_minus = Neg({x}_high)
            {x}_swapped = Concat<axis = -1>({x}_minus, {x}_low)
            {x}_straight = Mul({x}_plain, cos)
            {x}_crossed = Mul({x}_swapped, sin)
            {x}_heads = Add({x}_straight, {x}_crossed)
        """

    def _merge(self, y, x):
        return f"""
            {y}_ordered = Transpose<perm = [0, 2, 1, 3]>({x})
            {y} = Reshape({y}_ordered, {self._ints(0, 0, WIDTH)})
        """

    def _norm(self, y, x):
        self.weights[f"{y}_gain"] = 1 + self._normal(f"{y}_gain", WIDTH) / 8
        return f"{y} = RMSNormalization({x}, {y}_gain)\n"

    def _linear(self, y, x, depth, columns, gain=1):
        weight = self._normal(f"{y}_weight", depth, columns, scale=gain * depth**-0.5)
        if not self.decoder.int4:
            return f"{y} = MatMul({x}, {y}_weight)\n"
        blocks = weight.T.reshape(columns, -1, _BLOCK)
        scales = np.abs(blocks).max(-1) / 7
        codes = (np.round(blocks / scales[..., None]) + 8).astype(np.uint8)
        self.weights[f"{y}_codes"] = codes[..., ::2] | codes[..., 1::2] << 4
        self.weights[f"{y}_scales"] = scales
        sizes = f"K = {depth}, N = {columns}, bits = 4, block_size = {_BLOCK}"
        return f"{y} = com.microsoft.MatMulNBits<{sizes}>({x}, {y}_codes, {y}_scales)\n"

    def _normal(self, name, *shape, scale=1.0):
        random = np.random.default_rng([self.decoder.seed, *name.encode()])
        self.weights[name] = (random.standard_normal(shape) * scale).astype(np.float32)
        return self.weights[name]

    def _ints(self, *items):
        name = "ints_" + "_".join(map(str, items)).replace("-", "m")
        self.weights[name] = np.array(items, np.int64)
        return name
