"""`tenserve inspect`, `run` and `convert`."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tenserve_engine import load
from tests.support.commands import tenserve
from tests.support.hostile import HTML, OUTPUT, hostile_model
from tests.support.oracle import assert_same, parse
from tests.support.server import serving

X, N = np.float32([[1, -2]]), np.int64([3])
REQUEST = {"x": X.tolist(), "n": N.tolist()}
FILES = {
    "m.onnx": parse(
        """g (float[batch, 2] x, int64[1] n) => (float[batch, 2] y) {
            [widen] factor = Cast<to=1>(n)
            [scale] y = Mul(x, factor)
        }"""
    ),
    "alien.onnx": parse(
        "g (float[2] x) => (float[2] y) { a = acme.Foo(x) y = acme.Bar(a) }", domains={"acme": 1}
    ),
    "hostile.onnx": hostile_model(),
    "text.onnx": b"not a model",
    "request.json": json.dumps({"inputs": REQUEST}).encode(),
    "bare.json": json.dumps(REQUEST, indent=2).encode("utf-16"),
    "x.json": b"\xef\xbb\xbf [[1, -2.0]]\r\n",
    "broken.json": b'{"x": [[1, ',
    "about.json": b'{"description": "Scales.", "commit": null}',
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in FILES.items():
        Path(name).write_bytes(data)
    np.savez("both.npz", x=X, n=N)
    np.save("x.npy", X)
    np.save("wide.npy", X.astype(np.float64))
    np.save("half.npy", [0.5])
    np.save("pickled.npy", np.array([{}]))


def words(text):
    return " ".join(text.split())


def test_inspect_shows_signature_metadata_and_verdict():
    text = words(tenserve("inspect m.onnx --nodes").stdout)
    for part in (
        "opsets ai.onnx 17",
        "Inputs x float32[batch, 2] n int64[1] Outputs y float32[batch, 2]",
        "widen Cast",
        "factor: float32[1]",
        "Batching: safe",
        "curl http://127.0.0.1:8000/v2/models/m/predict",
    ):
        assert part in text


def test_the_curl_line_works():
    rows_by_arguments = {"m.onnx": 1, "m.onnx --dim batch=500": 500, "hostile.onnx": 1}
    with serving("m.onnx", "hostile.onnx") as server:
        for arguments, rows in rows_by_arguments.items():
            line = tenserve(f"inspect {arguments}").stdout.splitlines()[-1]
            line = line.replace("http://127.0.0.1:8000", server.url)
            answer = subprocess.check_output(line, shell=True, stderr=subprocess.DEVNULL)
            (output,) = json.loads(answer)["outputs"].values()
            assert np.shape(output) == (rows, 2)


def test_inspect_describes_a_model_that_cannot_load():
    assert "Unsupported operators acme.Bar acme.Foo" in words(
        tenserve("inspect alien.onnx", exit_code=1).stdout
    )
    report = json.loads(tenserve("inspect alien.onnx --json", exit_code=1).stdout)
    assert report["unsupported_operators"] == ["acme.Bar", "acme.Foo"]
    assert (report["inputs"][0]["type"], report["batching"]) == ("float32[2]", None)


@pytest.mark.parametrize(
    "inputs",
    [
        "request.json",
        "bare.json",
        "both.npz",
        "-",
        "x.npy n=[3]",
        "x.json n=3",
        "x=wide.npy n=both.npz",
        f"'{json.dumps(REQUEST)}'",
        "x.npy factor=[3]",
    ],
)
def test_run_reads_inputs_in_every_form(inputs):
    result = tenserve(f"run m.onnx {inputs} --json", stdin=FILES["request.json"])
    assert json.loads(result.stdout) == {"outputs": {"y": [[3, -6]]}}


def test_run_writes_outputs():
    tenserve("run m.onnx both.npz -o out.npz --value y --value factor")
    assert_same(dict(np.load("out.npz")), {"y": X * 3, "factor": np.float32([3])})
    tenserve("run m.onnx both.npz -o out.npy")
    assert_same(np.load("out.npy"), X * 3)
    tenserve("run m.onnx both.npz -o out.json")
    assert json.loads(Path("out.json").read_text()) == {"outputs": {"y": [[3, -6]]}}


def test_run_generates_inputs_repeats_and_profiles():
    line = "run m.onnx --dim batch=50 --repeat 3 --profile --no-optimize"
    text = words(tenserve(line).stdout)
    for part in ("Ran 3 times", "y float32[50, 2] min", "Time by operator", "scale Mul"):
        assert part in text
    report = json.loads(tenserve(f"{line} --json").stdout)
    assert len(report["seconds"]) == 3
    assert [step["name"] for step in report["profile"]] == ["widen", "scale"]


@pytest.mark.parametrize(("flag", "is_v2"), [("", True), ("--v1", False)])
def test_convert(flag, is_v2):
    tenserve(f"convert m.onnx m.rten {flag} --metadata license=MIT --metadata about.json")
    assert Path("m.rten").read_bytes().startswith(b"RTEN") == is_v2
    model = load("m.rten")
    assert (model.metadata.description, model.metadata.properties["license"]) == ("Scales.", "MIT")
    assert_same(model.run({"x": X, "n": N}), {"y": X * 3})


FAILURES = {
    "inspect absent.onnx": "absent.onnx",
    "inspect text.onnx": "text.onnx",
    "run alien.onnx": "acme.Bar",
    "run m.onnx absent.npy": "absent.npy: No such file",
    "run m.onnx x.npy": "input 'n' is missing",
    "run m.onnx wide.npy": "say which input wide.npy is",
    "run m.onnx x.npy n=half.npy": "input 'n' is int64, which cannot hold 0.5",
    "run m.onnx x.npy n=pickled.npy": "pickled.npy is not a readable numpy file",
    "run m.onnx both.npz x.npy": "input 'x' is given twice",
    "run m.onnx broken.json": "broken.json: ",
    "run m.onnx x=[[1]] n=3": "must have size 2 on axis 1",
    "run m.onnx --dim rows=2": "unknown dimension 'rows'; the open ones are 'batch'",
    "run m.onnx --value facter": "did you mean 'factor'",
    "run m.onnx --value y --value n -o x.npy": "holds one array, not 2",
    "run m.onnx -o absent/out.npz": "cannot write absent/out.npz",
    "convert alien.onnx out.rten": "acme.Bar",
    "convert m.onnx absent/out.rten": "absent/out.rten",
    "convert m.onnx out.rten --metadata colour=red": "colour",
}


@pytest.mark.parametrize(("line", "cause"), FAILURES.items(), ids=FAILURES)
def test_a_failure_is_one_line_and_changes_no_file(line, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    (message,) = tenserve(line, exit_code=1).stderr.splitlines()
    assert message.startswith("error: ") and cause in message
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx --dim batch",
        "run m.onnx both.npz --dim batch=2",
        "run m.onnx -o out.csv",
        "run m.onnx --repeat 0",
        "convert m.onnx other.onnx",
        "convert m.onnx m.rten --metadata broken.json",
    ],
)
def test_a_wrong_command_line_exits_with_2(line):
    assert "Invalid value" in tenserve(line, exit_code=2).stderr


@pytest.mark.parametrize(
    ("line", "exit_code"),
    [
        ("inspect hostile.onnx --nodes", 0),
        ("inspect hostile.onnx --nodes --json", 0),
        ("run hostile.onnx --profile --trace-nan", 0),
        ("run hostile.onnx --profile --trace-nan --json", 0),
        ("run hostile.onnx --value absent", 1),
    ],
)
def test_names_stay_text(line, exit_code):
    result = tenserve(line, exit_code)
    text = result.stdout + result.stderr
    assert text.replace("\n", "").isprintable()
    assert HTML[:10] in text and "[bold]" in text


def test_run_traces_a_nan():
    origin = json.loads(tenserve("run hostile.onnx --trace-nan --json").stdout)["first_nan"]
    assert (origin["op_type"], origin["output"], origin["kind"]) == ("Sqrt", OUTPUT, "nan")
