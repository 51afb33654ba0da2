"""Serve the demo and the console from the copy installed in this interpreter's environment."""

import json
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from support import ROOT, check, free_port, running, wait_until_ready

import tenserve
import tenserve_engine

SOURCE = ROOT / "app/tenserve"


def main(work: Path) -> None:
    files = [Path(package.__file__ or "") for package in (tenserve, tenserve_engine)]
    check(all(file.is_relative_to(sys.prefix) for file in files), "the installed copy is in use")
    check(all(file.with_name("py.typed").exists() for file in files), "it is marked as typed")

    port = free_port()
    url, command = f"http://127.0.0.1:{port}", Path(sys.prefix, "bin/tenserve")
    with running(command, "serve", "--port", port, log=work / "server.log") as server:
        wait_until_ready(url)
        request = json.loads((SOURCE / "demo/request.json").read_text())
        for name in ("digits", "digits-rten"):
            response = httpx.post(f"{url}/v2/models/{name}/predict", json=request)
            check(
                response.raise_for_status().json()["outputs"]["digit"] == [7], f"{name} reads a 7"
            )

        assets = [file for file in (SOURCE / "console").iterdir() if file.suffix not in ("", ".py")]
        routes = {"/" if f.name == "index.html" else f"/console/{f.name}": f for f in assets}
        served = [httpx.get(url + route).content == f.read_bytes() for route, f in routes.items()]
        check("/" in routes and all(served), f"the console's {len(routes)} files are served")

        server.send_signal(signal.SIGTERM)
        check(server.wait(30) == 0, "SIGTERM ends the server with status 0")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
