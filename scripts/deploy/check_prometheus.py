"""Have a real Prometheus scrape a server, with deploy/prometheus.yaml. Needs `prometheus`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from support import MODEL, ROOT, Mlp, check, isolate, running, wait_for, wait_until_ready

SERVER, PROMETHEUS = "http://127.0.0.1:8000", "http://127.0.0.1:9090"
REQUESTS = 5
KEY = "for-the-check"


def value_of(query: str) -> float:
    response = httpx.get(f"{PROMETHEUS}/api/v1/query", params={"query": query})
    return sum(
        float(row["value"][1]) for row in response.raise_for_status().json()["data"]["result"]
    )


def main(work: Path) -> None:
    model, config = Mlp(), work / "prometheus.yaml"
    config.write_text(
        (ROOT / "deploy" / config.name).read_text().replace("tenserve:", "127.0.0.1:")
    )
    server = [sys.executable, "-m", "tenserve", "serve", model.write(work / "models")]
    prometheus = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={work}/data"]
    settings = {"TENSERVE_CACHE_DIR": f"{work}/cache", "TENSERVE_API_KEY": KEY}
    (work / "api-key").write_text(KEY)
    with (
        running(*server, log=work / "server.log", env=settings),
        running(*prometheus, log=work / "prometheus.log"),
    ):
        wait_until_ready(SERVER)
        check(all(model.is_served_at(SERVER, KEY) for _ in range(REQUESTS)), "the server answers")
        counted = f'tenserve_requests_total{{model="{MODEL}"}}'
        wait_for("a scrape", lambda: value_of(counted) >= REQUESTS, 60)
        check(value_of('up{job="tenserve"}') == 1, "Prometheus scrapes the server")
        check(value_of(counted) == REQUESTS, f"it counts the {REQUESTS} requests that were sent")


if __name__ == "__main__":
    isolate()
    with TemporaryDirectory() as folder:
        main(Path(folder))
