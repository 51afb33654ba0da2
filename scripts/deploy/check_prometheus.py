"""Have a real Prometheus scrape a server, load the alert rules and answer the dashboard's queries.

Needs `prometheus` and `promtool`.
"""

import json
import math
import re
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
from support import MODEL, ROOT, Mlp, check, isolate, output_of, running, wait_for, wait_until_ready

SERVER, PROMETHEUS = "http://127.0.0.1:8000", "http://127.0.0.1:9090"
REQUESTS = 5
KEY = "for-the-check"
GRAFANA_VARIABLES = {"$__rate_interval": "5m", "$instance": ".*", "$model": ".*"}


def ask(path: str, **parameters: str) -> Any:
    response = httpx.get(f"{PROMETHEUS}/api/v1/{path}", params=parameters, timeout=60)
    return response.raise_for_status().json()["data"]


def values_of(query: str) -> list[float]:
    values = (float(row["value"][1]) for row in ask("query", query=query)["result"])
    return [value for value in values if not math.isnan(value)]


def write_decoder(folder: Path) -> None:
    """The tests' tiny decoder, which gives the generation panels something to show."""
    sys.path.append(str(ROOT))
    from tests.support.decoders import Decoder

    Decoder().write(folder)


def send_traffic(model: Mlp) -> None:
    check(all(model.is_served_at(SERVER, KEY) for _ in range(REQUESTS)), "the server answers")
    completion = {"model": "decoder", "prompt": "a b", "max_tokens": 8, "temperature": 0}
    url = f"{SERVER}/v1/completions"
    httpx.post(url, json=completion, headers={"x-api-key": KEY}, timeout=60).raise_for_status()
    check(httpx.post(url, json=completion).status_code == 401, "it refuses a caller with no key")


def check_rules() -> None:
    rules = [rule for group in ask("rules")["groups"] for rule in group["rules"]]
    check(rules, f"Prometheus has loaded {len(rules)} rules")
    for rule in rules:
        # A rule on a misspelt metric would be valid, and never fire.
        measure = re.sub(r" (==|>) [\d.]+$", "", rule["query"])
        check(values_of(measure), f"{rule['name']} has data to judge")


def check_dashboard() -> None:
    dashboard = json.loads((ROOT / "deploy/dashboard.json").read_text())
    for variable in dashboard["templating"]["list"]:
        if found := re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]):
            values = ask(f"label/{found[2]}/values", **{"match[]": found[1]})
            check(values, f"the dashboard's variable {variable['name']} has values")
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            query = re.sub(r"\$\w+", lambda name: GRAFANA_VARIABLES[name[0]], target["expr"])
            check(values_of(query), f"query {target['refId']} of {panel['title']!r} has data")


def main(work: Path) -> None:
    model, config = Mlp(), work / "prometheus.yaml"
    config.write_text(
        (ROOT / "deploy" / config.name).read_text().replace("tenserve:", "127.0.0.1:")
    )
    rules = shutil.copy(ROOT / "deploy/alerts.yaml", work)
    check("SUCCESS" in output_of("promtool", "check", "rules", rules), "promtool accepts the rules")
    server = [sys.executable, "-m", "tenserve", "serve", model.write(work / "models")]
    write_decoder(work / "models/decoder")
    prometheus = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={work}/data"]
    settings = {"TENSERVE_CACHE_DIR": f"{work}/cache", "TENSERVE_API_KEY": KEY}
    (work / "api-key").write_text(KEY)
    with (
        running(*server, "--no-kernels", log=work / "server.log", env=settings),
        running(*prometheus, log=work / "prometheus.log"),
    ):
        wait_until_ready(SERVER)
        # A rate needs a sample from before the traffic.
        wait_for("a first scrape", lambda: values_of("tenserve_tokens_total"))
        send_traffic(model)
        refused = 'tenserve_refusals_total{reason="unauthorized"} > 0'
        wait_for("a scrape after the traffic", lambda: values_of(refused), 60)
        check(values_of('up{job="tenserve"}') == [1], "Prometheus scrapes the server")
        counted = sum(values_of(f'tenserve_requests_total{{model="{MODEL}"}}'))
        check(counted == REQUESTS, f"it counts the {REQUESTS} requests that were sent")
        check_rules()
        check_dashboard()


if __name__ == "__main__":
    isolate()
    with TemporaryDirectory() as folder:
        main(Path(folder))
