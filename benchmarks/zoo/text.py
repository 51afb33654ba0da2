"""A sentence encoder in four precisions, and language models with a key/value cache."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.zoo.common import TEXTS, Cases, Feed, export

MINILM = "Xenova/all-MiniLM-L6-v2"


def minilm(kind: str, path: Path) -> Cases:
    """The published fp32 or int8 file, or ONNX Runtime's fp16 or 4-bit conversion of fp32."""
    source = hf_hub_download(MINILM, f"onnx/model{'_quantized' if kind == 'int8' else ''}.onnx")
    if kind == "fp16":
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = OnnxModel(onnx.load(source))
        model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        model.save_model_to_file(str(path))
    elif kind == "q4":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))
    else:
        shutil.copyfile(source, path)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(128)
    long = [" ".join((TEXTS[i % 4 :] + TEXTS * 3)[i // 4 :]) for i in range(8)]
    cases = {"": TEXTS[:1], "padded": TEXTS, "s128": long[:1], "b8s128": long}
    rows = {case: tokenizer.encode_batch(texts) for case, texts in cases.items()}
    keys = ("input_ids", "ids"), ("attention_mask",) * 2, ("token_type_ids", "type_ids")
    return {c: {k: np.array([getattr(e, f) for e in rows[c]]) for k, f in keys} for c in rows}


def decoder(repo: str, dynamo: bool, path: Path) -> Cases:
    """A language model with a key/value cache: prompts (empty cache) and one decoding step."""
    import torch
    import transformers as hf

    load = hf.AutoModelForCausalLM.from_pretrained
    model = load(repo, dtype=torch.float32, attn_implementation="eager")
    config, tokenizer = model.config, Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    slots = [f"{i}.{kv}" for i in range(config.num_hidden_layers) for kv in ("key", "value")]
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)

    def forward(ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = hf.DynamicCache()
        for i, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys[:, :, :0], values[:, :, :0], i)
            cache.layers[i].keys, cache.layers[i].values = keys, values
        columns = torch.arange(mask.shape[1])
        seen = (columns <= columns[past[0].shape[2] :, None]) & (mask[:, None, None] != 0)
        bias = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
        out = model(ids, attention_mask=bias, position_ids=positions, past_key_values=cache)
        return out.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    def feed(batch: int, start: int, stop: int) -> Feed:
        ids = np.array([tokenizer.encode(" ".join(TEXTS[i:])).ids[:stop] for i in range(batch)])
        past = [np.zeros((batch, heads, 0, 64), np.float32)] * len(slots)
        if start:
            prompt = map(torch.from_numpy, feed(batch, 0, start).values())
            past = [t.detach().numpy().copy() for t in forward(*prompt)[1:]]
        return {
            "input_ids": ids[:, start:].copy(),
            "attention_mask": np.ones_like(ids),
            "position_ids": np.tile(np.arange(start, stop), (batch, 1)),
        } | {f"past_key_values.{s}": t for s, t in zip(slots, past, strict=True)}

    axes = {k: {0: "batch", 1: "sequence"} for k in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {f"past_key_values.{s}": {0: "batch", 2: "past"} for s in slots}
    axes |= {f"present.{s}": {0: "batch", 2: "total"} for s in slots}
    outputs = ["logits", *(f"present.{s}" for s in slots)]
    export(model, forward, path, feed(2, 5, 9), axes, outputs, dynamo)
    return {"": feed(1, 0, 16), "step": feed(1, 16, 17), "b2": feed(2, 8, 12)}
