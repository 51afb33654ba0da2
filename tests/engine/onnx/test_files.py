"""Files as they really arrive: with external data, behind links, cut short, or not models."""

import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
from onnx import numpy_helper

from tenserve_engine import load
from tests.support.protos import external_tensor, refusal, returning

DATA = np.arange(6, dtype=np.float32).tobytes()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
WHOLE = returning(numpy_helper.from_array(np.ones(5000, np.float32))).SerializeToString()


def model_bytes(shape=(6,), location="w.bin", **entries):
    return returning(external_tensor(shape, location=location, **entries)).SerializeToString()


def lay_out(root, files):
    """Bytes become a file, and text a link."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.symlink_to(content)
    return root / next(iter(files))


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({}, [0, 1]),
        ({"offset": 16}, [4, 5]),
        ({"length": 8}, [0, 1]),
        ({"offset": 4, "length": 8, "checksum": "ignored"}, [1, 2]),
        ({"location": "./w.bin"}, [0, 1]),
        ({"location": ".\\w.bin"}, [0, 1]),
    ],
    ids=str,
)
def test_offset_and_length_are_optional(tmp_path, entries, expected):
    path = lay_out(tmp_path, {"model.onnx": model_bytes([2], **entries), "w.bin": DATA})
    assert load(path).run({})["y"].tolist() == expected


HUB = {
    "hub/models--a/snapshots/1/onnx/model.onnx": "../../../blobs/m",
    "hub/models--a/snapshots/1/onnx/w.bin": "../../../blobs/w",
}
SHARED_STORE = {
    "hub/models--a/blobs/w": "../../blobs/bb/w",
    "hub/blobs/bb/w": DATA,
    "hub/blobs/.huggingface-shared-blobs": b"1\n",
}
LAYOUTS = {
    "hub": {**HUB, "hub/models--a/blobs/m": model_bytes(), "hub/models--a/blobs/w": DATA},
    "hub-with-shared-data": {**HUB, **SHARED_STORE, "hub/models--a/blobs/m": model_bytes()},
    "hub-with-both-shared": {
        **HUB,
        **SHARED_STORE,
        "hub/models--a/blobs/m": "../../blobs/aa/m",
        "hub/blobs/aa/m": model_bytes(),
    },
    "kubernetes": {
        "model.onnx": "..data/model.onnx",
        "w.bin": "..data/w.bin",
        "..data": "..2026_01",
        "..2026_01/model.onnx": model_bytes(),
        "..2026_01/w.bin": DATA,
    },
    "link-to-the-model": {"a/m.onnx": "../b/m.onnx", "b/m.onnx": model_bytes(), "b/w.bin": DATA},
    "link-into-a-hub": {
        "served/m.onnx": f"../{next(iter(HUB))}",
        **HUB,
        **SHARED_STORE,
        "hub/models--a/blobs/m": model_bytes(),
    },
}


@pytest.mark.parametrize("snapshot", [False, True], ids=["mapped", "snapshot"])
@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS.keys())
def test_models_behind_links_load(tmp_path, files, snapshot):
    model = load(lay_out(tmp_path, files), snapshot=snapshot)
    assert model.run({})["y"].tobytes() == DATA


BAD_DATA = {
    "missing": ({"location": "absent.bin"}, "'absent.bin' is missing"),
    "no-location": ({"location": ""}, "no usable location"),
    "null": ({"location": "w\0.bin"}, "no usable location"),
    "parent": ({"location": "../private.bin"}, "outside the model's folder"),
    "disguised-parent": ({"location": "sub/../../private.bin"}, "outside the model's folder"),
    "link-out": ({"location": "link.bin"}, "outside the model's folder"),
    "linked-folder": ({"location": "up/private.bin"}, "outside the model's folder"),
    "link-to-a-hub": ({"location": "hub.bin"}, "outside the model's folder"),
    "loop": ({"location": "loop.bin"}, "cannot be read"),
    "long-name": ({"location": "x" * 100_000}, "cannot be read"),
    "folder": ({"location": "."}, "a folder"),
    "pipe": ({"location": "pipe"}, "not a regular file"),
    "pointer": ({"location": "pointer.bin"}, "Git LFS pointer"),
    "past-the-end": ({"offset": 4}, "has 24 bytes of at least 28"),
    "wrong-length": ({"length": 20}, "does not fit its shape"),
    "negative": ({"offset": -4}, "'-4', not a number"),
}


@pytest.mark.parametrize(("entries", "cause"), BAD_DATA.values(), ids=BAD_DATA.keys())
def test_bad_external_data_is_refused(tmp_path, entries, cause):
    files = {
        "m/model.onnx": model_bytes(**entries),
        "m/w.bin": DATA,
        "m/pointer.bin": POINTER,
        "m/link.bin": "../private.bin",
        "m/hub.bin": "../hub/blobs/bb/w",
        "m/loop.bin": "loop.bin",
        "m/up": "..",
        "private.bin": DATA,
        **SHARED_STORE,
    }
    path = lay_out(tmp_path, files)
    os.mkfifo(tmp_path / "m/pipe")
    message = refusal(path)
    assert "weight 'w'" in message and cause in message


def test_an_absolute_location_is_refused(tmp_path):
    files = {"m/model.onnx": model_bytes(location=tmp_path / "w.bin"), "w.bin": DATA}
    assert "outside the model's folder" in refusal(lay_out(tmp_path, files))


def test_external_data_needs_a_path():
    assert "load the model by its path" in refusal(model_bytes())


def zipped(name):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(name, WHOLE)
    return archive.getvalue()


IMPOSTORS = {
    "empty": b"",
    "Git LFS pointer": POINTER,
    "zip archive; unpack": zipped("model.onnx"),
    "PyTorch checkpoint": zipped("model/data.pkl"),
    "gzip": gzip.compress(WHOLE),
    "safetensors": (8).to_bytes(8, "little") + b'{"w":{}}' + bytes(99),
    "GGUF": b"GGUF\3\0\0\0",
    "pickle": pickle.dumps({}),
    "HTML": b"\n<!DOCTYPE html><title>Sign in</title>",
    "JSON": b'{"error": "not found"}',
    "ONNX as text": b"ir_version: 8\ngraph {}",
    "text file": b"Entry not found",
    "zeros": bytes(5000),
    "truncated: it has 9,000 bytes": WHOLE[:9000],
    "damaged": WHOLE + b"\xff" * 20,
    "not an ONNX or RTen model": b"\x89PNG\r\n\x1a\n" + bytes(99),
}


@pytest.mark.parametrize("kind", IMPOSTORS)
def test_a_file_is_called_what_it_is(tmp_path, kind):
    path = lay_out(tmp_path, {"model.onnx": IMPOSTORS[kind]})
    assert kind in refusal(path).removeprefix(f"cannot load {path}: ")


def test_a_file_cut_at_any_point_is_called_truncated():
    data = returning(numpy_helper.from_array(np.ones(3, np.float32))).SerializeToString()
    for size in range(2, len(data)):
        assert "truncated" in refusal(data[:size])


@pytest.mark.parametrize(
    ("name", "cause"), [("absent\n.onnx", "No such file"), (".", "a folder"), ("a\0", "null")]
)
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause, snapshot):
    assert cause in refusal(tmp_path / name, snapshot=snapshot)
