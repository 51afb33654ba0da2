"""Submit deploy/kubernetes to a real API server as a dry run, and parse deploy/compose.yaml.

Needs etcd, kube-apiserver, kubectl, openssl and Docker Compose. conda-forge has etcd,
kubernetes-server, kubernetes-client and docker-compose.
"""

import json
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from support import ROOT, check, isolate, output_of, running, wait_for

from tenserve import Settings

KINDS = {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}


@contextmanager
def api_server(work: Path) -> Iterator[list[str]]:
    """Run etcd and an API server, and give the kubectl command that reaches it."""
    token, key = secrets.token_hex(), work / "signing.key"
    (work / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    output_of("openssl", "genrsa", "-out", key, 2048)
    server = [
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=https://127.0.0.1:6443",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--token-auth-file={work}/tokens.csv",
        f"--cert-dir={work}",
    ]
    kubectl = [
        "kubectl",
        "--kubeconfig=/dev/null",
        "--server=https://127.0.0.1:6443",
        f"--certificate-authority={work}/apiserver.crt",
        f"--token={token}",
        f"--cache-dir={work}/kubectl",
    ]
    probe = [*kubectl, "get", "--raw=/readyz"]
    with (
        running("etcd", f"--data-dir={work}/etcd", log=work / "etcd.log"),
        running(*server, log=work / "apiserver.log"),
    ):
        wait_for(
            "the API server", lambda: not subprocess.run(probe, capture_output=True).returncode
        )
        yield kubectl


def dry_run(kubectl: list[str], *source: object, stdin: str | None = None) -> Any:
    strict = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json"]
    return json.loads(output_of(*kubectl, "apply", *strict, *source, stdin=stdin))


def check_kubernetes(kubectl: list[str]) -> None:
    restricted = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    output_of(*kubectl, "label", "namespace", "default", *restricted)
    output_of(*kubectl, "create", "serviceaccount", "default")

    accepted = dry_run(kubectl, "--kustomize", ROOT / "deploy/kubernetes")["items"]
    objects = {item["kind"]: item for item in accepted}
    check(objects.keys() == KINDS, f"the API server accepts {', '.join(sorted(KINDS))}")

    template = objects["Deployment"]["spec"]["template"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}, "spec": template["spec"]}
    admitted = dry_run(kubectl, "--filename=-", stdin=json.dumps(pod))
    check(admitted["kind"] == "Pod", "its pod is admitted under the restricted security standard")

    selectors = [
        objects["Service"]["spec"]["selector"],
        objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
    ]
    labels = template["metadata"]["labels"].items()
    check(all(s and s.items() <= labels for s in selectors), "the selectors match that pod")

    known = {f"TENSERVE_{name.upper()}" for name in [*Settings.model_fields, "cache_max_bytes"]}
    variables = {variable["name"] for variable in template["spec"]["containers"][0]["env"]}
    check(variables <= known, "each of its variables is a setting")


def check_compose() -> None:
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    services = output_of(*compose, "-f", ROOT / "deploy/compose.yaml", "config", "--services")
    check(set(services.split()) == {"tenserve", "prometheus"}, "Compose accepts its file")


if __name__ == "__main__":
    isolate()
    check_compose()
    with TemporaryDirectory() as folder, api_server(Path(folder)) as command:
        check_kubernetes(command)
