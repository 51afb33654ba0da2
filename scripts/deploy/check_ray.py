"""Run deploy/ray/serve.yaml on a local Ray cluster, and kill a replica under load.

Run it with an interpreter that has this project, its `ray` extra and tritonclient[http]. Ray asks
cloud metadata addresses when it starts, so the check has a network with nothing but loopback.
"""

import os
import re
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
import tritonclient.http as triton  # type: ignore[import-untyped]
import yaml  # type: ignore[import-untyped]
from support import MODEL, ROOT, Mlp, check, isolate, output_of, running, wait_for

ADDRESS, DASHBOARD = "127.0.0.1:8000", "http://127.0.0.1:8265"
TOOLS = Path(sys.executable).parent
CALLERS = 4
TOKEN = secrets.token_hex()


@dataclass
class Load:
    """Callers that send one request after another, with the end time of each by its outcome."""

    model: Mlp
    right: list[float] = field(default_factory=list)
    wrong: list[float] = field(default_factory=list)
    failed: list[float] = field(default_factory=list)
    _done: threading.Event = field(default_factory=threading.Event)

    @contextmanager
    def applied(self) -> Iterator[None]:
        callers = [threading.Thread(target=self._call, args=[i]) for i in range(CALLERS)]
        for caller in callers:
            caller.start()
        try:
            yield
        finally:
            self._done.set()
            for caller in callers:
                caller.join()

    def _call(self, first_seed: int) -> None:
        client = triton.InferenceServerClient(ADDRESS)
        for seed in count(first_seed, CALLERS):
            if self._done.wait(0.02):
                break
            x, expected = self.model.example(seed)
            tensor = triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)
            try:
                answer = client.infer(MODEL, [tensor]).as_numpy("y")
                outcome = self.right if np.allclose(answer, expected, atol=1e-4) else self.wrong
            except Exception as error:
                print(f"a request failed: {error!s:.100}", flush=True)
                outcome = self.failed
            outcome.append(time.monotonic())
        client.close()


def dashboard(route: str) -> Any:
    headers = {"authorization": f"Bearer {TOKEN}"}
    return httpx.get(DASHBOARD + route, headers=headers, timeout=30).raise_for_status().json()


def two_replicas(without: int = 0) -> list[Any] | None:
    application = dashboard("/api/serve/applications/")["applications"].get("tenserve", {})
    if application.get("status") == "DEPLOY_FAILED":
        sys.exit(f"FAILED: {application['message']}")
    replicas = application.get("deployments", {}).get("tenserve", {}).get("replicas", [])
    healthy = [r for r in replicas if r["state"] == "RUNNING" and r["pid"] != without]
    return healthy if len(healthy) == 2 else None


def answers_logged(replica: Any, work: Path) -> int:
    log = work / "ray/session_latest/logs" / replica["log_file_path"].lstrip("/")
    return len(re.findall(r"POST \S+ 200", log.read_text()))


def cache_files(pid: int, cache: Path) -> dict[str, int]:
    """The large cache files that a process maps: their sizes by inode."""
    files = {}
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if str(cache) in line:
            addresses, _, _, _, inode, *_ = line.split()
            start, end = (int(address, 16) for address in addresses.split("-"))
            files[inode] = end - start
    return {inode: size for inode, size in files.items() if size > 2**20}


def check_cluster(model: Mlp, work: Path) -> None:
    replicas = wait_for("two replicas", two_replicas)
    with (load := Load(model)).applied():
        wait_for("answers from both", lambda: all(answers_logged(r, work) >= 20 for r in replicas))
        check(load.right and not load.wrong + load.failed, "both replicas give right answers")

        first, second = (cache_files(replica["pid"], work / "cache") for replica in replicas)
        mapped = sum(first.values())
        check(mapped >= model.weights.nbytes, f"one maps {mapped >> 20} MiB of weights")
        check(first == second, "the other maps the very same files")

        for action in ("load", "unload"):
            url = f"http://{ADDRESS}/v2/repository/models/{MODEL}/{action}"
            reply = httpx.post(url, headers={"authorization": "Bearer admin"}, timeout=30)
            check(reply.is_client_error and "config file" in reply.text, f"{action} says why not")

        victim, killed_at = replicas[0]["pid"], time.monotonic()
        os.kill(victim, signal.SIGKILL)
        replicas = wait_for("a new replica", lambda: two_replicas(without=victim))
        replaced_at = time.monotonic()
        wait_for("answers from it", lambda: all(answers_logged(r, work) >= 20 for r in replicas))

    meanwhile = sum(killed_at < moment < replaced_at for moment in load.right)
    check(
        meanwhile,
        f"the other gave {meanwhile} answers in the {replaced_at - killed_at:.0f} s until then",
    )
    check(len(load.failed) <= CALLERS, f"killing one failed {len(load.failed)} requests in flight")
    check(not load.wrong, f"none of {len(load.right)} answers was wrong")


def main(work: Path) -> None:
    model = Mlp()
    models, cache = str(model.write(work / "models")), str(work / "cache")
    # On an empty cache, each replica would switch to kernels and packed weights at its own time.
    output_of(sys.executable, "-m", "tenserve", "prepare", models, "--cache-dir", cache)
    config = yaml.safe_load((ROOT / "deploy/ray/serve.yaml").read_text())
    config["applications"][0]["args"] |= {
        "models": [models],
        "cache_dir": cache,
        "admin_key": "admin",
    }
    (work / "serve.yaml").write_text(yaml.safe_dump(config))

    (work / "token").write_text(TOKEN)
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": f"{work}/token"}
    head = ["--head", "--block", "--node-ip-address=127.0.0.1", "--disable-usage-stats"]
    head += ["--num-cpus=2", f"--object-store-memory={2**28}", f"--temp-dir={work}/ray"]
    with running(TOOLS / "ray", "start", *head, log=work / "ray.log"):
        wait_for("Ray", lambda: dashboard("/api/version"))
        output_of(TOOLS / "serve", "deploy", f"--address={DASHBOARD}", work / "serve.yaml")
        check_cluster(model, work)


if __name__ == "__main__":
    isolate()
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        main(Path(folder))
