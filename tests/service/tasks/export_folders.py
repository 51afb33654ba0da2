"""Exports model folders as users do, and records what their own libraries answer.

    python -m tests.service.tasks.export_folders FOLDER [NAME ...]

It needs `optimum-onnx[onnxruntime]`, `sentence-transformers<5.2` and Pillow, in an environment of
their own. `TENSERVE_TEST_FOLDERS=FOLDER` then adds these models to the tests.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from tests.support.task_samples import PAIRS, QUERY, TEXTS, pictures

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PIPELINES = {
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"),
    "ner": ("dslim/bert-base-NER", "token-classification"),
    "resnet-50": ("microsoft/resnet-50", "image-classification"),
    "vit": ("google/vit-base-patch16-224", "image-classification"),
}


def export(folder, source, task, **options):
    from optimum.exporters.onnx import main_export

    if not folder.exists():
        main_export(source, folder, task=task, do_validation=False, **options)


def embedder(folder):
    from sentence_transformers import SentenceTransformer, models

    def load(backend):
        if folder.name == "distiluse":
            name = "sentence-transformers/distiluse-base-multilingual-cased-v2"
            return SentenceTransformer(name, backend=backend)
        prompts = {"query": "query: ", "passage": "passage: "}
        model = SentenceTransformer("intfloat/e5-small-v2", backend=backend, prompts=prompts)
        model[1] = models.Pooling(384, pooling_mode="cls")
        return model

    if folder.name == "minilm-st":
        export(folder, MINILM, "auto")
        model = SentenceTransformer(MINILM)
        model.max_seq_length = 512  # The export leaves out the file that says 256.
    else:
        if not folder.exists():
            load("onnx").save_pretrained(str(folder))
        model = load("torch")
    prompt_name = "query" if folder.name == "e5-cls" else None
    vectors = model.encode(TEXTS, prompt_name=prompt_name)
    return {"prompt_name": prompt_name, "vectors": vectors.tolist()}


def reranker(folder):
    import torch
    from sentence_transformers import CrossEncoder

    export(
        folder, RERANKER, "text-classification", optimize=folder.name.partition("marco-")[2] or None
    )
    model = CrossEncoder(RERANKER, activation_fn=torch.nn.Identity())
    return {"logits": model.predict([(QUERY, text) for text in TEXTS] + PAIRS).tolist()}


def classifier(folder):
    from transformers import pipeline

    source, task = PIPELINES[folder.name]
    export(folder, source, task)
    if task == "token-classification":
        return {"results": pipeline(task, source, aggregation_strategy="first")(TEXTS)}
    if task == "text-classification":
        inputs = TEXTS + [{"text": first, "text_pair": second} for first, second in PAIRS]
        return {"results": pipeline(task, source)(inputs, top_k=None, truncation=True)}
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, name) for name in pictures()]
        for path, data in zip(paths, pictures().values(), strict=True):
            path.write_bytes(data)
        return {"results": pipeline(task, source)(list(map(str, paths)), top_k=20)}


ORACLES = {
    **dict.fromkeys(["minilm-st", "e5-cls", "distiluse"], embedder),
    **dict.fromkeys(["ms-marco", "ms-marco-O3"], reranker),
    **dict.fromkeys(PIPELINES, classifier),
}

if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in sys.argv[2:] or ORACLES:
        folder = Path(sys.argv[1], name)
        (folder / "oracle.json").write_text(json.dumps(ORACLES[name](folder), default=float))
