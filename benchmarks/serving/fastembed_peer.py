"""Embeds texts with fastembed, whenever `embeddings.py` asks. It runs in its own environment."""

import json
import sys
from pathlib import Path

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

path, threads = Path(sys.argv[1]), int(sys.argv[2])
TextEmbedding.add_custom_model(
    "local/model",
    PoolingType.MEAN,
    normalization=True,
    sources=ModelSource(hf="local/model"),
    dim=384,
    model_file=f"onnx/{path.name}",
)
model = TextEmbedding("local/model", threads=threads, specific_model_path=str(path.parents[1]))
# The file pads and cuts every text to 128 tokens.
model.model.tokenizer.enable_padding()
model.model.tokenizer.enable_truncation(512)

texts = json.loads(input())
ways = {"alone": (texts, 1), "sorted": (sorted(texts, key=len), 8)}
print(len(list(model.embed(texts[:16]))), flush=True)
for line in sys.stdin:
    ordered, size = ways[line.strip()]
    print(len(list(model.embed(ordered, batch_size=size))), flush=True)
