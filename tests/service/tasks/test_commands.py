"""`tenserve run` and `inspect` on folders and tables."""

import csv
import io
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tenserve.commands import run_tables
from tests.support.commands import tenserve
from tests.support.pipelines import COLUMNS, RECORDS, ROWS, as_csv
from tests.support.task_folders import ID, STATES


@pytest.fixture(autouse=True)
def working_directory(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in folders.iterdir():
        Path(path.name).symlink_to(path)
    Path("rows.csv").write_bytes(as_csv().encode("cp1252"))
    Path("reviews.csv").write_text('label;Review\n1;"=good\nfilm"\n-2,5;bad\n')
    Image.new("RGB", (9, 9), "blue").save("photo.jpg")


def table(text):
    return list(csv.reader(io.StringIO(text)))


def test_a_csv_file_gets_scikit_learns_scores(pipeline):
    _, labels, scores = pipeline
    tenserve("run churn.onnx rows.csv -o scored.csv")
    written = Path("scored.csv").read_bytes()
    assert written.startswith(b"\xef\xbb\xbf")
    header, *rows = table(written.decode("utf-8-sig"))
    assert header == [
        *COLUMNS,
        "output_label",
        "output_probability_leaves",
        "output_probability_stays",
    ]
    assert [row[5] for row in rows] == labels
    np.testing.assert_allclose(np.float64([row[6:] for row in rows]), scores, atol=1e-6)
    assert (rows[0][3], rows[3][0], rows[4][4]) == ("São Paulo", "-2.25", "'=basic")

    assert table(tenserve("run churn.onnx -", stdin=as_csv().encode()).stdout) == [header, *rows]
    slip = tenserve("run churn.onnx -", stdin=as_csv().replace("gold", "GOLD").encode())
    assert "warning: row 1 (line 2), column 'plan': the model knows 'gold'" in slip.stderr
    Path("rows.json").write_text(json.dumps({"instances": RECORDS}))
    printed = json.loads(tenserve("run churn.onnx rows.json --json --value output_label").stdout)
    assert printed == {"predictions": [{"output_label": label} for label in labels]}


def test_a_long_file_shows_progress_and_a_late_fault_writes_nothing(monkeypatch):
    monkeypatch.setattr(run_tables, "_QUIET_SECONDS", 0)
    Path("long.csv").write_text(as_csv(ROWS * 1000), "utf-8")
    progress = tenserve("run churn.onnx long.csv -o scored.csv").stderr
    assert "row 1 of 5,000" in progress
    assert "5,000 rows in" in progress
    before = Path("scored.csv").read_bytes()
    Path("long.csv").write_text(as_csv([*ROWS * 1000, ["old", 1, 1, "", ""]]), "utf-8")
    failed = tenserve("run churn.onnx long.csv -o scored.csv", 1)
    assert "row 5001 (line 5002), column 'Age'" in failed.stderr
    assert Path("scored.csv").read_bytes() == before


RUNS = {
    "sentiment good 'x=bad' --top-k 1": [
        ["text", "label", "score"],
        ["good", "POSITIVE", "0.731"],
        ["x=bad", "NEGATIVE", "0.731"],
    ],
    "sentiment reviews.csv --column review": [
        ["label", "Review", "predicted_label", "score", "label_2", "score_2"],
        ["1", "'=good\nfilm", "POSITIVE", "0.731", "NEGATIVE", "0.268"],
        ["-2,5", "bad", "NEGATIVE", "0.731", "POSITIVE", "0.268"],
    ],
    "reranker --query a bad good": [
        ["text", "index", "relevance_score"],
        ["good", "1", "0.880"],
        ["bad", "0", "0.119"],
    ],
    "tagger 'in Paris' 42": [
        ["text", "entity", "label", "score", "start", "end"],
        ["in Paris", "Paris", "LOC", "0.870", "3", "8"],
        ["42", "", "", "", "", ""],
    ],
    "colours photo.jpg --top-k 1": [["file", "label", "score"], ["photo.jpg", "blue", "0.785"]],
}


@pytest.mark.parametrize("line", RUNS)
def test_run_writes_each_tasks_answers(line):
    rows = table(tenserve(f"run {line}").stdout)
    assert [[x[:5] if x[:2] == "0." else x for x in row] for row in rows] == RUNS[line]


def test_run_embeds_lines_and_says_which_were_cut():
    ran = tenserve("run embedder - -o vectors.npy", stdin=b"a\r\n\r\n" + b"good " * 40)
    assert "cut at the model's limit of 16 tokens: 1" in ran.stderr
    mean = STATES[[ID["[CLS]"], ID["a"], ID["[SEP]"]]].mean(0)
    vectors = np.load("vectors.npy")
    assert vectors.shape == (2, 4)
    np.testing.assert_allclose(vectors[0], mean / np.linalg.norm(mean), atol=1e-6)


@pytest.mark.parametrize("first", ["[12:00] good", '"good"', "42", "{name} is good"])
def test_a_file_of_texts_may_start_like_json(first):
    Path("texts.txt").write_text(f"{first}\n")
    assert table(tenserve("run sentiment texts.txt").stdout)[1][0] == first


def test_the_encoding_of_files_is_not_that_of_arguments():
    Path("texts.txt").write_bytes("кино".encode("cp1251"))
    rows = table(tenserve("run sentiment texts.txt café --encoding cp1251").stdout)
    assert [row[0] for row in rows] == ["text", "кино", "café"]


def test_an_only_column_may_hold_delimiters_and_its_header_is_named():
    Path("one.csv").write_text('review\ngood; good\n"bad, bad"\na | b\nfilm\n')
    ran = tenserve("run sentiment one.csv")
    texts = ["review", "good; good", "bad, bad", "a | b", "film"]
    assert [row[0] for row in table(ran.stdout)] == texts
    assert "the first row, 'review', is taken as the column's name" in ran.stderr

    Path("titled.csv").write_text("Reviews\nid;review\n1;good\n")
    assert "it has 'id', 'review'" in tenserve("run sentiment titled.csv", 1).stderr


def test_a_text_can_be_looked_into_and_tensors_still_work():
    from_text = tenserve("run sentiment good --value logits --json").stdout
    tensors = "input_ids=[[2,5,3]] attention_mask=[[1,1,1]] token_type_ids=[[0,0,0]]"
    assert (
        from_text
        == tenserve(f"run sentiment {tensors} --json").stdout
        == '{"outputs":{"logits":[[0.0,1.0]]}}\n'
    )


FAILURES = {
    "sentiment absent.csv": "absent.csv: No such file",
    "sentiment reviews.csv": "it has 'label', 'Review'; choose with --column",
    "sentiment photo.jpg": "takes no images: its task is classification",
    "broken good": "takes no text: tokenizer.json is not a usable tokenizer",
    "reranker good": "needs --query",
    "colours photo.jpg absent.png": "absent.png: No such file",
    "churn.onnx rows.csv photo.jpg": "give one table",
    "churn.onnx rows.csv -o out.npy": "go in a .csv or a .json file",
    "churn.onnx rows.csv --encoding ascii": "is not ascii text",
}


@pytest.mark.parametrize("line", FAILURES)
def test_run_names_what_is_wrong(line):
    assert FAILURES[line] in tenserve(f"run {line}", 1).stderr


TASKS = {
    "embedder": ("embedding", "data"),
    "reranker": ("rerank", "results"),
    "sentiment": ("classification", "results"),
    "tagger": ("entities", "results"),
    "colours": ("image-classification", "results"),
    "churn.onnx": (None, "predictions"),
}


@pytest.mark.parametrize("model", TASKS)
def test_inspect_names_the_task_and_prints_requests_that_work(server, model):
    task, key = TASKS[model]
    printed = tenserve(f"inspect {model}").stdout
    assert (f"Task: {task}" in printed) == (task is not None)
    lines = [line for line in printed.splitlines() if line.startswith("  curl")]
    for line in lines if task else lines[:-1]:
        command = line.replace("127.0.0.1:8000", server.address) + " --silent --fail-with-body"
        assert json.loads(subprocess.check_output(["sh", "-c", command]))[key]
    assert len(lines) > (task is None)
