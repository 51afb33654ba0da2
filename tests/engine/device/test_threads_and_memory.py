"""Thread shares, cancellation between kernels, subnormals, and the memory that runs leave."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from tenserve_engine import RunCancelled, RunOptions, ThreadShare, load
from tenserve_engine.device import workspace
from tenserve_engine.device.device import Device, default_device
from tenserve_engine.device.thread_pool import Team
from tenserve_engine.storage.cache import Cache
from tests.support.arrays import normal
from tests.support.oracle import parse

LAYERS = 12


@pytest.fixture(scope="module")
def chain():
    layers = " ".join(f"h{i + 1} = MatMul(h{i}, w)" for i in range(LAYERS))
    text = f"g (float[n, 256] h0) => (float[n, 256] h{LAYERS}) {{ {layers} }}"
    return load(parse(text, w=normal(256, 256) / 16), kernels=True, threads=3)


@pytest.fixture
def between_kernels(monkeypatch):
    """Makes a run call its `cancelled` after every launch, and gives that run's workspace."""
    opened, open_workspace = [], workspace.Workspace.open
    monkeypatch.setattr(workspace, "_NANOSECONDS_BETWEEN_CHECKS", 1)
    monkeypatch.setattr(
        workspace.Workspace,
        "open",
        lambda *given: opened.append(given[0]) or open_workspace(*given),
    )
    return lambda: opened[-1]


def recorded(model, rows, **options):
    """Inputs whose next run replays a tape, and their answer."""
    feeds = {"h0": normal(rows, 256)}
    model.run(feeds, options=RunOptions(**options))
    return feeds, model.run(feeds, options=RunOptions(**options))[f"h{LAYERS}"]


def test_a_replayed_run_follows_its_share_from_kernel_to_kernel(chain, between_kernels):
    feeds, expected = recorded(chain, 200)
    share, shares, invited = ThreadShare(3), [1, 2, 1, 3, 64, 1, 2], []

    def change_share():
        team = between_kernels()._team
        words = range(Team.INVITED + 1, Team.INVITED + 2)
        if team[Team.FINISHED] and len(invited) <= len(shares) and team[Team.FINISHED] < LAYERS:
            invited.append(sum(team[word] >= 0 for word in words))
            share.threads = shares[min(len(invited), len(shares)) - 1]
            for word in words:
                team[word] = -1
        return False

    between_kernels()._team[Team.FINISHED] = 0
    result = chain.run(feeds, options=RunOptions(share=share, cancelled=change_share))
    np.testing.assert_array_equal(result[f"h{LAYERS}"], expected)
    # The word that is watched is written only when a launch invites a third thread.
    assert invited[1:] == [0, 0, 0, 1, 1, 0, 0]


def test_shares_that_change_at_any_moment_never_change_an_answer(chain):
    feeds, expected = recorded(chain, 100)
    shares, rng = [ThreadShare(1) for _ in range(4)], np.random.default_rng(0)

    def runs(share):
        return [chain.run(feeds, options=RunOptions(share=share)) for _ in range(15)]

    with ThreadPoolExecutor(len(shares)) as pool:
        futures = [pool.submit(runs, share) for share in shares]
        while not all(future.done() for future in futures):
            shares[rng.integers(4)].threads = int(rng.integers(1, 5))
            time.sleep(1e-4)
    for future in futures:
        for result in future.result():
            np.testing.assert_array_equal(result[f"h{LAYERS}"], expected)


@pytest.mark.parametrize("threads", [0, -1, 1.0, True, None])
def test_a_share_is_at_least_one_thread(threads):
    with pytest.raises(ValueError, match="whole number above 0"):
        ThreadShare(threads)


def test_a_replayed_run_is_cancelled_between_kernels(chain, between_kernels):
    feeds, expected = recorded(chain, 150)
    team = between_kernels()._team
    team[Team.FINISHED] = 0
    with pytest.raises(RunCancelled):
        chain.run(feeds, options=RunOptions(cancelled=lambda: team[Team.FINISHED] >= 3))
    assert team[Team.FINISHED] == 3
    np.testing.assert_array_equal(chain.run(feeds)[f"h{LAYERS}"], expected)


def test_concurrent_runs_share_one_set_of_workers():
    device = Device()
    device.start(Cache())
    threads = device._most_workers + 2
    with ExitStack() as leases:
        for _ in range(20):
            leases.enter_context(device.lease(threads, ThreadShare(1)))
    assert device.workers == threads - 1


@pytest.mark.parametrize("threads", [1, 3])
def test_subnormals_are_flushed_on_every_thread_and_only_inside_kernels(threads):
    text = "g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }"
    model = load(parse(text, w=np.eye(64, dtype=np.float32)), kernels=True, threads=threads)
    x = np.full((5000, 64), 1e-40, np.float32)
    assert not model.run({"x": x})["y"].view(np.int32).any()
    assert (x * np.float32(2)).view(np.int32).all()


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ("y = Div(x, x)", 1e-40),
        ("root = Sqrt(x) y = Log(root)", 1e-40),
        ("small = Exp(x) y = Log(small)", -90.0),
        ("small = Softmax(x) y = Log(small)", [0.0, -90.0]),
    ],
)
def test_subnormals_are_kept_where_a_zero_would_be_magnified(nodes, x):
    model = parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}")
    feeds = {"x": np.full(2, x, np.float32)}
    got, expected = (load(model, kernels=kernels).run(feeds)["y"] for kernels in (True, False))
    np.testing.assert_allclose(got, expected, rtol=1e-5)
    assert np.isfinite(got).all()


def test_idle_workspaces_are_given_back_unasked():
    device = Device(idle_seconds=0.05)
    device.start(Cache())
    with device.lease(1) as first, device.lease(1) as second:
        blocks = [weakref.ref(each.empty((2**20,)).base) for each in (first, second)]
    del first, second
    deadline = time.monotonic() + 30
    while any(block() is not None for block in blocks) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [block() for block in blocks] == [None, None]
    assert device.idle_bytes == 0


def test_a_workspace_that_was_just_used_is_kept(chain):
    chain.run({"h0": normal(1000, 256)})
    device = default_device()
    device.trim(idle_for=60)
    assert device.idle_bytes > 1000 * 256 * 4
    device.trim()
    assert device.idle_bytes == 0


def test_recording_a_tape_keeps_nothing_of_the_request(chain):
    gc.disable()
    try:
        for _ in range(2):
            x = normal(7, 256)
            given = weakref.ref(x)
            chain.run({"h0": x})
            del x
            assert given() is None
    finally:
        gc.enable()
