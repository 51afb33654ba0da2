"""Models loaded from private copies of their files."""

import gc
import hashlib
import os
import shutil

import numpy as np
import onnx
import pytest

from tenserve_engine import LoadError, load
from tenserve_engine.storage import mapping, snapshots
from tenserve_engine.storage.cache import Cache
from tests.support.protos import proto
from tests.support.resources import folder_size, mappings_under, open_descriptors

X = {"x": np.ones((1, 200), np.float32)}


def save(folder, fill, external=False):
    folder.mkdir(exist_ok=True)
    text = "g (float[n,200] x) => (y) { t = Transpose(w) y = MatMul(x, t) }"
    model = proto(text, w=np.full((100, 200), fill, np.float32))
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=external, location="weights")
    return path


HARM = {
    "overwritten": lambda path, new: shutil.copyfile(new, path),
    "truncated": lambda path, _: os.truncate(path, 0),
    "deleted": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("harm", HARM.values(), ids=HARM.keys())
@pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])
@pytest.mark.parametrize("cache", ["cache", "/dev/null/cache"], ids=["disk", "memory"])
def test_harm_to_the_original_changes_no_answer(tmp_path, harm, external, cache):
    old, new = save(tmp_path / "old", 1, external), save(tmp_path / "new", 2, external)
    model = load(old, snapshot=True, cache_dir=tmp_path / cache)
    for path in old.parent.iterdir():
        harm(path, new.parent / path.name)
    assert model.run(X)["y"][0, 0] == 200


def test_equal_files_share_one_copy(tmp_path):
    paths = [save(tmp_path / name, 1) for name in "ab"]
    copies = [Cache(tmp_path / "cache").snapshot(path) for path in paths]
    assert copies[0].buffer == paths[0].read_bytes()
    assert copies[1].sha256() == hashlib.sha256(paths[0].read_bytes()).hexdigest()
    assert len(mappings_under(tmp_path)) == 1


def test_a_hash_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(mapping, "_SETTLING_NS", -(10**9))
    path, cache = save(tmp_path, 1), Cache(tmp_path / "cache")
    cache.snapshot(path)
    with monkeypatch.context() as patch:
        patch.delattr(os, "pread")
        assert cache.snapshot(path).buffer == path.read_bytes()
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        save(tmp_path, 2)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` would.
    assert cache.snapshot(path).buffer == path.read_bytes()


@pytest.mark.parametrize("reading", [1, 2], ids=["while-hashed", "while-copied"])
@pytest.mark.parametrize("harm", ["overwritten", "truncated"])
def test_a_file_that_changes_meanwhile_is_refused(tmp_path, monkeypatch, reading, harm):
    path, new = save(tmp_path / "old", 1), save(tmp_path / "new", 2)
    os.utime(path, (0, 0))
    readings, pread = [], os.pread

    def interrupted(*arguments):
        readings.append(arguments)
        if len(readings) == reading:
            HARM[harm](path, new)
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", interrupted)
    with pytest.raises(LoadError, match="changed while it was being read"):
        load(path, snapshot=True, cache_dir=tmp_path / "cache")
    assert folder_size(tmp_path / "cache") == 0


@pytest.mark.parametrize("snapshot", [False, True], ids=["mapped", "snapshot"])
def test_loading_and_unloading_leaves_nothing_behind(tmp_path, snapshot):
    path, cache = save(tmp_path, 1, external=True), tmp_path / "cache"
    sizes = set()
    for _ in range(200):
        model = load(path, snapshot=snapshot, cache_dir=cache)
        assert model.run(X)["y"][0, 0] == 200
        assert not open_descriptors(tmp_path)
        sizes.add(folder_size(cache))
    assert mappings_under(tmp_path)
    del model
    gc.collect()
    assert not mappings_under(tmp_path)
    assert len(sizes) == 1
