"""Prepared weights and compiled code in the disk cache."""

import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from tenserve_engine import EngineError
from tenserve_engine.storage import cache as cache_module
from tenserve_engine.storage import mapping
from tenserve_engine.storage.cache import Cache
from tests.support.arrays import unaligned
from tests.support.resources import folder_size, mappings_under, open_descriptors

WEIGHT = np.arange(300 * 200, dtype=np.float32).reshape(300, 200)


def doubled(cache, source=WEIGHT, recipe="double"):
    return cache.array(recipe, [source], lambda: source * 2)


def never():
    pytest.fail("the entry should have come from the cache")


def entries(folder):
    return sorted(folder.rglob("*.entry"))


def start_python(script, *arguments):
    prelude = "import sys, numpy as np; from tenserve_engine.storage.cache import Cache\n"
    command = [sys.executable, "-c", prelude + script, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


RESULTS = {
    "large": WEIGHT,
    "transposed": np.arange(900 * 700, dtype=np.float32).reshape(900, 700).T,
    "strided-row": np.arange(2**20, dtype=np.int32)[None, ::2],
    "whole-pages": np.ones(2**17, np.uint8),
    "bfloat16": WEIGHT.astype(ml_dtypes.bfloat16),
    "small": WEIGHT[:3, :5],
    "scalar": np.array(7),
    "empty": np.zeros((0, 4)),
}


@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS.keys())
@pytest.mark.parametrize("writable", [True, False], ids=["disk", "memory"])
def test_arrays_are_aligned_padded_and_read_only(tmp_path, result, writable):
    folder = tmp_path if writable else "/dev/null/cache"
    for _ in range(2):
        array = Cache(folder).array("copy", [result], lambda: result)
        np.testing.assert_array_equal(array, result, strict=True)
        assert array.flags.c_contiguous and not array.flags.writeable
        assert array.ctypes.data % 64 == 0
        if array.size:
            flat = array.reshape(-1).view(np.uint8)
            assert not np.lib.stride_tricks.as_strided(flat, [flat.size + 64])[-64:].any()
        array = flat = None


def test_strings_are_not_written(tmp_path):
    words = np.array(["word"] * 20_000, object)
    assert Cache(tmp_path).array("upper", [words], lambda: words + "s")[-1] == "words"
    assert not entries(tmp_path)


def test_the_folder_is_made_only_for_a_large_array(tmp_path):
    cache = Cache(tmp_path / "cache")
    doubled(cache, WEIGHT[:2])
    assert not cache.folder.exists()
    doubled(cache)
    assert cache.folder.stat().st_mode & 0o077 == 0


def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSERVE_CACHE_DIR", str(tmp_path / "chosen"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Cache().folder == tmp_path / "chosen"
    monkeypatch.delenv("TENSERVE_CACHE_DIR")
    assert Cache().folder == tmp_path / "tenserve"


def test_equal_content_is_built_once_wherever_it_lies(tmp_path):
    doubled(Cache(tmp_path))
    cached = Cache(tmp_path).array("double", [unaligned(WEIGHT)], never)
    np.testing.assert_array_equal(cached, WEIGHT * 2)


@pytest.mark.parametrize("from_cache", [False, True], ids=["plain", "views-of-an-entry"])
def test_different_sources_never_share_an_entry(tmp_path, from_cache):
    cache = Cache(tmp_path)
    square = np.arange(400 * 400, dtype=np.float32).reshape(400, 400)
    square = doubled(cache, square, "source") if from_cache else square
    changed = square.copy()
    changed[-1, -1] = 0
    halves = [square[:200], square[200:], square[::2], square[1::2]]
    turned = [square.T, square[::-1], square[:, ::-1], square.reshape(200, 800)]
    for source in [square, changed, square.view(np.int32), *halves, *turned]:
        np.testing.assert_array_equal(doubled(cache, source), source * 2, strict=True)
    assert cache.array("negate", [square], lambda: -square)[0, 1] == -square[0, 1]


@pytest.mark.parametrize("view", [np.transpose, lambda a: a[:, ::2]], ids=["transposed", "strided"])
def test_hashing_makes_no_large_copy(tmp_path, view):
    source = view(np.ones((4096, 2048), np.float32))
    tracemalloc.start()
    Cache(tmp_path).array("first", [source], lambda: source[0, :1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.nbytes / 4


def test_one_mapping_is_shared_holds_no_descriptor_and_ends_with_its_last_view(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        arrays = list(pool.map(lambda _: doubled(Cache(tmp_path)), range(8)))
    assert len({array.ctypes.data for array in arrays}) == 1
    assert not open_descriptors(tmp_path)
    view = arrays[0][5:].T
    arrays.clear()
    assert len(mappings_under(tmp_path)) == 1
    assert view[0, 0] == 2000
    del view
    assert not mappings_under(tmp_path)


def flip_a_bit(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


def link_elsewhere(path, _):
    path.symlink_to(path.rename(path.parent.parent / "moved"))


def give_away(path, _):
    if os.geteuid():
        pytest.skip("only root can give a file to another user")
    os.chown(path, 12345, 12345)


DAMAGE = {
    "emptied": lambda path, _: os.truncate(path, 0),
    "truncated": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "one-bit": flip_a_bit,
    "another-entry": lambda path, other: shutil.copy(other, path),
    "folder-deleted": lambda path, _: shutil.rmtree(path.parent),
    "writable-by-others": lambda path, _: path.chmod(0o666),
    "folder-writable-by-others": lambda path, _: path.parent.chmod(0o777),
    "owned-by-another": give_away,
    "link": link_elsewhere,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE.keys())
def test_a_doubtful_entry_is_rebuilt(tmp_path, damage):
    cache = Cache(tmp_path)
    cache.blob("other", lambda: b"else" * 1000)
    [other] = entries(tmp_path)
    cache.blob("kernel", lambda: b"code" * 1000)
    [path] = set(entries(tmp_path)) - {other}
    damage(path, other)
    builds = []
    assert cache.blob("kernel", lambda: builds.append(1) or b"code" * 1000) == b"code" * 1000
    assert builds == [1]
    assert cache.blob("kernel", never) == b"code" * 1000


def test_the_least_recently_used_entries_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSERVE_CACHE_MAX_BYTES", "1M")
    cache = Cache(tmp_path)
    kept_in_use = doubled(cache, recipe="evicted while mapped")
    doubled(cache, recipe="popular")
    for index in range(12):
        for path in entries(tmp_path):  # File times are too coarse to order so quick a test.
            os.utime(path, (0, path.stat().st_mtime - 1))
        cache.array("popular", [WEIGHT], never)
        doubled(cache, recipe=str(index))
        assert folder_size(tmp_path) <= 2**20
    assert len(entries(tmp_path)) >= 3
    np.testing.assert_array_equal(kept_in_use, WEIGHT * 2)


def test_a_size_that_is_not_one_is_refused(monkeypatch):
    monkeypatch.setenv("TENSERVE_CACHE_MAX_BYTES", "plenty")
    with pytest.raises(EngineError, match="TENSERVE_CACHE_MAX_BYTES is 'plenty'"):
        Cache()


@pytest.mark.parametrize("fault", ["not-a-folder", "over-the-limit"])
def test_memory_stands_in_with_one_warning(tmp_path, monkeypatch, caplog, fault):
    if fault == "not-a-folder":
        (tmp_path / "cache").touch()
    else:
        monkeypatch.setenv("TENSERVE_CACHE_MAX_BYTES", "0")
    for _ in range(2):
        cache = Cache(tmp_path / "cache")
        np.testing.assert_array_equal(doubled(cache), WEIGHT * 2)
        assert cache.blob("kernel", lambda: b"code") == b"code"
    [warning] = caplog.messages
    assert str(tmp_path) in warning


def test_a_folder_that_fills_up_is_still_read(tmp_path):
    Cache(tmp_path).blob("old", lambda: b"from the disk")
    process = start_python(
        """import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache = Cache(sys.argv[1])
print(cache.array("ones", [], lambda: np.ones(10**5)).sum(), cache.blob("old", bytes))""",
        tmp_path,
    )
    output, log = process.communicate()
    assert output == "100000.0 b'from the disk'\n"
    assert log.count("cannot write to the cache folder") == 1
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".entry"]


def test_two_processes_fill_it_at_once(tmp_path):
    script = """cache = Cache(sys.argv[1])
print(flush=True), input()
arrays = [cache.array(str(i), [], lambda: np.full(10**5, i)) for i in range(40)]
print(all((array == i).all() for i, array in enumerate(arrays)))"""
    processes = [start_python(script, tmp_path) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate() for process in processes] == [("True\n", "")] * 2
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".entry"] * 40


def test_what_a_killed_writer_left_is_removed_but_not_while_it_lives(tmp_path, monkeypatch):
    writer = start_python(
        """from tenserve_engine.storage.entries import Draft
def stalling():
    yield bytes(10**6)  # More than a file's buffer holds.
    print(flush=True), input()
Cache(sys.argv[1])._store.put(Draft("slow", 10**7, stalling))""",
        tmp_path,
    )
    writer.stdout.readline()
    Cache(tmp_path).blob("first", bytes)
    assert len(list(tmp_path.rglob("*.unfinished"))) == 1
    writer.send_signal(signal.SIGKILL)
    writer.communicate()
    monkeypatch.setenv("TENSERVE_CACHE_MAX_BYTES", "1G")  # A new store, as after a restart.
    Cache(tmp_path).blob("second", bytes)
    assert not list(tmp_path.rglob("*.unfinished"))


def make_group_writable(folder, *, set_group_id):
    """With `set_group_id`, this is what Kubernetes does to a volume that has an fsGroup."""
    for path in folder, *folder.rglob("*"):
        bits = 0o660 | (0o2110 if path.is_dir() and set_group_id else 0)
        path.chmod(path.stat().st_mode | bits)


def test_entries_survive_a_kubernetes_fs_group(tmp_path, caplog):
    Cache(tmp_path).blob("kernel", lambda: b"code")
    for start in range(2):
        make_group_writable(tmp_path, set_group_id=True)
        Cache(tmp_path).blob(f"new at start {start}", bytes)
        assert Cache(tmp_path).blob("kernel", never) == b"code"
    assert not caplog.messages


def test_entries_that_are_not_trusted_are_reported_once(tmp_path, caplog):
    for key in "ab":
        Cache(tmp_path).blob(key, lambda: b"old")
    make_group_writable(tmp_path, set_group_id=False)
    assert [Cache(tmp_path).blob(key, lambda: b"new") for key in "ab"] == [b"new"] * 2
    [warning] = caplog.messages
    assert "their group can write to them" in warning


def test_a_mapped_weights_hash_is_remembered_until_its_file_changes(tmp_path, monkeypatch):
    def halves(path):
        whole = np.frombuffer(mapping.map_file(path).buffer, np.float32)
        return [doubled(Cache(tmp_path), half)[0] for half in np.split(whole, 2)]

    monkeypatch.setattr(mapping, "_SETTLING_NS", -(10**9))
    path = tmp_path / "weights"
    np.float32([1, 2]).repeat(2**17).tofile(path)
    assert halves(path) == [2, 4]
    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "_hash", never)
        assert halves(path) == [2, 4]
    np.float32([3, 2]).repeat(2**17).tofile(path)
    os.utime(path, ns=(1, 1))
    assert halves(path) == [6, 4]


def test_a_read_only_folder_serves_a_copied_file_without_a_warning(tmp_path, monkeypatch, caplog):
    def weight_at(name):
        np.ones(2**17, np.float32).tofile(tmp_path / name)
        return np.frombuffer(mapping.map_file(tmp_path / name).buffer, np.float32)

    def refuse(*_):
        raise OSError("read-only file system")

    monkeypatch.setattr(mapping, "_SETTLING_NS", -(10**9))
    doubled(Cache(tmp_path), weight_at("original"))
    monkeypatch.setattr("tenserve_engine.storage.folder.Folder.write", refuse)
    assert Cache(tmp_path).array("double", [weight_at("copy")], never)[0] == 2
    assert not caplog.records
