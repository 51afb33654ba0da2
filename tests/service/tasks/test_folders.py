"""What a folder's files make of its model, in process."""

import re

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from tenserve.errors import InvalidRequest
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.entities import _spans
from tenserve.tasks.loading import load_abilities
from tenserve_engine import load
from tests.support.oracle import parse
from tests.support.task_folders import (
    FOLDERS,
    ID,
    LIMIT,
    STATES,
    WORDS,
    encoder,
    modules,
    safetensors,
    text_files,
    write_folder,
)
from tests.support.task_samples import photo, saved

TEXT = "a good film"
TOKENS = STATES[[ID[word] for word in ["[CLS]", "a", "good", "film", "[SEP]"]]]
WEIGHT = np.arange(8, dtype=np.float32).reshape(2, 4) / 9
DENSE = {
    "modules.json": modules("Pooling", "Dense"),
    "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    "2_Dense/model.safetensors": safetensors(
        **{"linear.weight": WEIGHT, "linear.bias": WEIGHT[1, :2]}
    ),
}


def unit(vector):
    return vector / np.linalg.norm(vector)


def pooled(**config):
    return {"modules.json": modules("Pooling"), "1_Pooling/config.json": config}


class Loaded:
    def __init__(self, folder, base, files=None, model=None, place="model.onnx", **config):
        path = write_folder(
            folder, model or FOLDERS[base][0], FOLDERS[base][1] | (files or {}), place
        )
        self.model = load(path)
        abilities = load_abilities(self.model, path, TaskConfig(**config))
        self.task, self.problem = abilities.task, abilities.problem

    def answers(self, steps):
        return [step.finish(self.model.run(step.inputs)) for step in steps]


EMBEDDINGS = {
    "says nothing": ({}, {}, unit(TOKENS.mean(0))),
    "cls": (pooled(pooling_mode_cls_token=True), {}, TOKENS[0]),
    "newer file": (pooled(pooling_mode="lasttoken"), {}, TOKENS[-1]),
    "weighted": (pooled(pooling_mode="weightedmean"), {}, np.arange(1, 6) @ TOKENS / 15),
    "two flags": (
        pooled(pooling_mode_mean_sqrt_len_tokens=True, pooling_mode_max_tokens=True),
        {},
        np.r_[TOKENS.max(0), TOKENS.sum(0) / 5**0.5],
    ),
    "normalized": (
        pooled(pooling_mode="cls") | {"modules.json": modules("Pooling", "Normalize")},
        {},
        unit(TOKENS[0]),
    ),
    "dense": (DENSE, {}, np.tanh(WEIGHT @ TOKENS[0] + WEIGHT[1, :2])),
    "fewer dimensions": (
        {"config_sentence_transformers.json": {"truncate_dim": 3}},
        {},
        unit(TOKENS.mean(0))[:3],
    ),
    "overridden": (
        pooled(pooling_mode="cls"),
        {"pooling": "max", "normalize": True},
        unit(TOKENS.max(0)),
    ),
    "prompt left out": (
        pooled(pooling_mode="mean", include_prompt=False),
        {"default_prompt_name": "query"},
        TOKENS[1:].mean(0),
    ),
    "shorter limit": (
        {"sentence_bert_config.json": {"max_seq_length": 4}},
        {},
        unit(TOKENS[[0, 1, 2, 4]].mean(0)),
    ),
    "cut on the left": (
        {"tokenizer_config.json": {"truncation_side": "left", "model_max_length": 4}},
        {},
        unit(TOKENS[[0, 2, 3, 4]].mean(0)),
    ),
    "vocabulary alone": (
        {"tokenizer.json": None, "vocab.txt": "\r\n".join(WORDS).encode("utf-8-sig")},
        {},
        unit(TOKENS.mean(0)),
    ),
    "keys set to null": (
        {"tokenizer_config.json": {"do_lower_case": None, "model_max_length": None}},
        {},
        unit(TOKENS.mean(0)),
    ),
    "head not exported": (text_files("ForMaskedLM"), {}, unit(TOKENS.mean(0))),
}


@pytest.mark.parametrize(("files", "config", "expected"), EMBEDDINGS.values(), ids=EMBEDDINGS)
def test_a_folder_says_how_to_embed(tmp_path, files, config, expected):
    loaded = Loaded(tmp_path, "embedder", files, place="onnx/model_quantized.onnx", **config)
    (vector,) = loaded.answers(loaded.task.embed([TEXT]))
    np.testing.assert_allclose(vector, expected, atol=1e-6)
    assert (vector.dtype, loaded.task.describe()["dimensions"]) == (np.float32, len(expected))


def test_an_export_of_one_length_is_padded_and_the_padding_not_pooled(tmp_path):
    model = encoder("output_0", "int32[1, 8] input_ids, int32[1, 8] attention_mask")
    loaded = Loaded(tmp_path, "embedder", model=model)
    assert loaded.task.describe()["max_length"] == 8
    np.testing.assert_allclose(
        loaded.answers(loaded.task.embed([TEXT])), [unit(TOKENS.mean(0))], atol=1e-6
    )


def test_roberta_has_two_positions_fewer(tmp_path):
    model = encoder(tokens="int64[b, s] input_ids, int64[b, s] position_ids")
    loaded = Loaded(tmp_path, "embedder", text_files("Model", model_type="roberta"), model)
    assert next(loaded.task.embed(["a"])).inputs["position_ids"].tolist() == [[2, 3, 4]]
    assert loaded.task.describe()["max_length"] == LIMIT - 2


@pytest.mark.parametrize("first", [0, 3, 6, 7, 13, 14, 40])
@pytest.mark.parametrize("second", [1, 6, 7, 8, 13, 15])
def test_pairs_are_cut_as_the_library_cuts_them(tmp_path, first, second):
    pair = ("good " * first, "bad " * second)
    tokenizer = Tokenizer.from_str(FOLDERS["sentiment"][1]["tokenizer.json"])
    tokenizer.no_padding()
    tokenizer.enable_truncation(LIMIT)
    (step,) = Loaded(tmp_path, "sentiment").task.classify([pair])
    expected = tokenizer.encode(*pair)
    assert step.inputs["input_ids"].tolist() == [expected.ids]
    assert step.inputs["token_type_ids"].tolist() == [expected.type_ids]
    assert step.truncated == (first + second > LIMIT - 3)


def test_text_after_much_space_is_reached_and_an_endless_text_is_not_read(tmp_path):
    task = Loaded(tmp_path, "embedder").task
    spaced, endless = task.embed([" " * 3000 + "good", "good " * 2_000_000])
    assert (spaced.tokens, spaced.truncated) == (3, False)
    assert (endless.tokens, endless.truncated) == (LIMIT, True)
    assert endless.size < 200


PROBLEMS = {
    "tokenizer.json is not a usable tokenizer": ("embedder", {"tokenizer.json": "{"}, {}),
    "tokenizer.json is a Git LFS pointer": (
        "embedder",
        {"tokenizer.json": "version https://git-lfs"},
        {},
    ),
    "there is no tokenizer.json": ("embedder", {"tokenizer.json": None}, {}),
    "config.json is not valid JSON": ("embedder", {"config.json": "{,}"}, {}),
    "config.json: Expected `object`": ("embedder", {"config.json": []}, {}),
    "there is no pooling mode 'median'": ("embedder", pooled(pooling_mode="median"), {}),
    "there is no 2_Dense/model.safetensors": (
        "embedder",
        DENSE | {"2_Dense/model.safetensors": None},
        {},
    ),
    "does not hold a dense layer": ("embedder", DENSE | {"2_Dense/model.safetensors": b"junk"}, {}),
    "LSTM is not supported": ("embedder", {"modules.json": modules("LSTM")}, {}),
    "outside the folder": ("embedder", {"modules.json": [{"type": "Pooling", "path": "../x"}]}, {}),
    "the model takes 16": ("embedder", {}, {"max_length": 17}),
    "'passage' is not among the prompts": ("embedder", {}, {"default_prompt_name": "passage"}),
    "no output of rank 2": ("embedder", {}, {"task": "classification"}),
    "3 labels are named": ("sentiment", text_files("ForSequenceClassification", "abc"), {}),
    "pictures become 9 by 9": ("colours", {"preprocessor_config.json": {"size": 9}}, {}),
    "at `$.size`": ("colours", {"preprocessor_config.json": {"size": -1}}, {}),
}


@pytest.mark.parametrize("cause", PROBLEMS)
def test_unusable_side_files_are_explained(tmp_path, cause):
    base, files, config = PROBLEMS[cause]
    loaded = Loaded(tmp_path, base, files, **config)
    assert loaded.task is None
    assert cause in loaded.problem


def test_a_model_that_the_folder_is_not_about_has_no_task(tmp_path):
    other = parse("g (float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }")
    masked = Loaded(tmp_path / "a", "embedder", text_files("ForMaskedLM"), encoder("logits"))
    for loaded in (
        Loaded(tmp_path / "b", "embedder", model=other),
        masked,
        Loaded(tmp_path / "c", "embedder", task="none"),
    ):
        assert (loaded.task, loaded.problem) == (None, "")


@pytest.mark.parametrize(
    ("problem_type", "scores"),
    [
        (None, [0.8808, 0.1192]),
        ("multi_label_classification", [0.8808, 0.5]),
        ("regression", [2, 0]),
    ],
)
def test_scores_follow_the_problem_type(tmp_path, problem_type, scores):
    files = text_files("ForSequenceClassification", "ab", problem_type=problem_type)
    loaded = Loaded(tmp_path, "sentiment", files)
    (best,) = loaded.answers(loaded.task.classify(["good good"]))
    assert best == [
        {"label": x, "score": pytest.approx(s, abs=1e-4)} for x, s in zip("ba", scores, strict=True)
    ]


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("B-X I-X O I-X B-X", [("X", 0, 1), ("X", 3, 3), ("X", 4, 4)]),
        ("B-X E-X I-X S-X I-Y", [("X", 0, 1), ("X", 2, 2), ("X", 3, 3), ("Y", 4, 4)]),
        ("NOUN NOUN O", [("NOUN", 0, 1)]),
    ],
)
def test_tags_join_into_entities(tags, spans):
    assert _spans(tags.split()) == spans


CONVNEXT = {
    "size": 8,
    "crop_pct": 0.8,
    "resample": 3,
    "image_mean": [0.1, 0.2, 0.3],
    "image_std": 0.25,
}
TIMM = {
    "input_size": [3, 8, 8],
    "crop_pct": 0.8,
    "interpolation": "bicubic",
    "mean": [0.1, 0.2, 0.3],
    "std": [0.25] * 3,
}


@pytest.mark.parametrize(
    "files",
    [
        {"preprocessor_config.json": CONVNEXT},
        {"preprocessor_config.json": None, "config.json": TIMM},
        {"preprocessor_config.json": None, "config.json": {"pretrained_cfg": TIMM}},
    ],
)
def test_a_picture_is_resized_by_its_shorter_edge_and_cropped(tmp_path, files):
    task = Loaded(tmp_path, "colours", files).task
    (step,) = task.classify([saved(photo(), "PNG", compress_level=0)])
    cropped = np.asarray(photo().resize((14, 10), Image.BICUBIC))[1:9, 3:11]
    expected = (cropped / 255 - [0.1, 0.2, 0.3]) / 0.25
    np.testing.assert_allclose(
        step.inputs["pixel_values"][0].transpose(1, 2, 0), expected, atol=1e-5
    )

    strip = saved(Image.new("L", (1, 1_000_000)), "PNG")
    with pytest.raises(InvalidRequest, match="takes 100000000 pixels"):
        task.check([strip])


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    grey = Image.fromarray(np.full((8, 8), 51 * 257, np.uint16))
    (step,) = Loaded(tmp_path, "colours").task.classify([saved(grey, "PNG")])
    np.testing.assert_allclose(step.inputs["pixel_values"], 0.4, atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_pictures_are_refused_or_read(tmp_path):
    task, random = Loaded(tmp_path, "colours").task, np.random.default_rng(0)
    exif = Image.Exif()
    exif[0x0112] = 6
    refused = 0
    for kind in ("JPEG", "PNG", "WEBP"):
        whole = saved(photo().resize((24, 16)), kind, exif=exif)
        for _ in range(100):
            file = np.frombuffer(whole, np.uint8).copy()
            file[random.integers(len(file), size=3)] = random.integers(256, size=3)
            try:
                list(task.classify([file.tobytes()[: random.choice([len(file), 40, 300])]]))
            except InvalidRequest as error:
                refused += bool(re.match("image 0 is", str(error)))
    assert 100 < refused < 300
