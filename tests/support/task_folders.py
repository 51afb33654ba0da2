"""Tiny model folders whose answers can be worked out by hand."""

import json

import numpy as np
from tokenizers.implementations import BertWordPieceTokenizer

from tests.support.oracle import parse
from tests.support.small_models import put

WORDS = "[PAD] [UNK] [CLS] [SEP] a good bad film ada love ##lace paris in , query : cafe".split()  # noqa: SIM905
ID = {word: index for index, word in enumerate(WORDS)}
LIMIT = 16
STATES = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype(np.float32)
"""The encoder's state for each token."""

_TOKENS = "int64[b, s] input_ids, int64[b, s] attention_mask, int64[b, s] token_type_ids"


def write_folder(folder, model, files, name="model.onnx"):
    """Each file is given as bytes, as text or as a JSON value. None leaves it out."""
    for path, content in {name: model, **files}.items():
        if content is not None:
            text = content if isinstance(content, bytes | str) else json.dumps(content)
            put(folder / path, text.encode() if isinstance(text, str) else text)
    return folder / name


def text_files(head, labels=(), **config):
    tokenizer = BertWordPieceTokenizer(ID)
    # As in all-MiniLM, the file holds settings that are not the model's.
    tokenizer.enable_padding(length=6)
    tokenizer.enable_truncation(6)
    config = {"architectures": [f"Bert{head}"], "max_position_embeddings": LIMIT} | config
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {"model_max_length": 1e30},
        "config.json": config | ({"id2label": dict(enumerate(labels))} if labels else {}),
    }


def by_word(width, **rows):
    table = np.zeros((len(WORDS), width), np.float32)
    for word, row in rows.items():
        table[ID.get(word) or ID[f"##{word}"]] = row
    return table


def encoder(output="last_hidden_state", tokens=_TOKENS):
    graph = f"g ({tokens}) => (float[b, s, 4] {output}) {{ {output} = Gather(states, input_ids) }}"
    return parse(graph, states=STATES)


def classifier(table):
    """Its logits are the sum of the tokens' rows, where the second text of a pair counts twice."""
    return parse(
        f"""g ({_TOKENS}) => (float[b, {table.shape[1]}] logits) {{
            rows = Gather(table, input_ids)
            weights = Gather(by_type, token_type_ids)
            weighted = Mul(rows, weights)
            logits = ReduceSum<keepdims = 0>(weighted, axis)
        }}""",
        table=table,
        by_type=np.float32([[1], [2]]),
        axis=[1],
    )


def tagger(table):
    shape = f"[b, s, {table.shape[1]}]"
    return parse(
        f"g ({_TOKENS}) => (float{shape} logits) {{ logits = Gather(table, input_ids) }}",
        table=table,
    )


def colours():
    """Its logits are the mean red, green and blue of the picture's top half."""
    return parse(
        """g (float[b, 3, 8, 8] pixel_values) => (float[b, 3] logits) {
            top = Slice(pixel_values, zero, four, two)
            logits = ReduceMean<axes = [2, 3], keepdims = 0>(top)
        }""",
        zero=[0],
        four=[4],
        two=[2],
    )


def safetensors(**tensors):
    header, data = {}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": offsets}
        data += tensor.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def modules(*kinds):
    return [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}" if index else ""}
        for index, kind in enumerate(["Transformer", *kinds])
    ]


_TAGS = ["O", "B-PER", "I-PER", "B-LOC"]
FOLDERS = {
    "embedder": (
        encoder(),
        text_files("Model")
        | {"config_sentence_transformers.json": {"prompts": {"query": "query: "}}},
    ),
    "sentiment": (
        classifier(by_word(2, bad=[1, 0], good=[0, 1])),
        text_files("ForSequenceClassification", ["NEGATIVE", "POSITIVE"]),
    ),
    "reranker": (
        classifier(by_word(1, bad=-1, good=1, love=30)),
        text_files("ForSequenceClassification", ["LABEL_0"]),
    ),
    "tagger": (
        tagger(
            by_word(4, ada=[0, 4, 0, 0], love=[0, 0, 2, 0], lace=[0, 0, 0, 9], paris=[0, 0, 0, 3])
        ),
        text_files("ForTokenClassification", _TAGS),
    ),
    "colours": (
        colours(),
        {
            "config.json": {"id2label": {"0": "red", "1": "green", "2": "blue"}},
            "preprocessor_config.json": {"size": 8, "image_mean": [0, 0, 0], "image_std": 0.5},
        },
    ),
}


def write_folders(root):
    for name, (model, files) in FOLDERS.items():
        write_folder(root / name, model, files)
    return root
