"""Nothing that scans, builds or makes examples runs on the event loop."""

import asyncio
import os
import threading

import httpx
import pytest

import tenserve
from tenserve.serving.repository import loader, watcher
from tenserve_engine import Model, runner
from tests.support.small_models import write_models


def noting_its_thread(function, threads):
    def noted(*arguments, **keywords):
        threads.add((function.__name__, threading.current_thread() is threading.main_thread()))
        return function(*arguments, **keywords)

    return noted


def test_slow_work_is_done_on_other_threads(tmp_path, monkeypatch):
    settings = tenserve.Settings(models=[write_models(tmp_path, "double")])
    application, threads = tenserve.create_app(settings), set()
    slow = [(os, "scandir"), (loader, "load"), (Model, "example_inputs"), (Model, "close")]
    for owner, name in [*slow, (runner, "compile_program")]:
        monkeypatch.setattr(owner, name, noting_its_thread(getattr(owner, name), threads))

    async def use():
        transport = httpx.ASGITransport(application)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            for outputs in [["y"], ["z"], ["inner"], ["y", "w"]] * 4:
                body = {"inputs": {"x": [[1, 2, 3]]}, "outputs": outputs}
                (await client.post("/v2/models/double/predict", json=body)).raise_for_status()
            for path in ("/openapi.json", "/v2/models/double/example", "/v2/models/double/nodes"):
                (await client.get(path)).raise_for_status()
            for action in ("index", "models/double/load", "models/double/unload"):
                (await client.post(f"/v2/repository/{action}")).raise_for_status()
        await application.stop()

    asyncio.run(use())
    assert len(threads) == 5 and not any(on_the_loop for _, on_the_loop in threads), threads


def test_the_watcher_outlives_a_fault(caplog):
    faults = [asyncio.CancelledError(), KeyError("a fault")]

    async def scan():
        raise faults.pop()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(watcher.watch(scan, None, 0))
    assert "a fault" in caplog.text and not faults
