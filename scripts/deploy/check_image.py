"""Build the Dockerfile and run it: on a read-only root, with one CPU and 2 GiB, as its own user.

With buildah, run this as root. Where there is no container runtime, set BUILDAH_ISOLATION=chroot
and STORAGE_DRIVER=vfs.
"""

import argparse
import json
import os
import secrets
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
from support import ROOT, Mlp, check, free_port, output_of, running, wait_until_ready

CACHE = "/var/cache/tenserve"
USER = 10001
MEMORY = 2 * 2**30
ON_KERNELS = """
import glob, sys, tenserve_engine as engine
model = engine.load(glob.glob("/models/**/*.onnx", recursive=True)[0])
steps = model.run(model.example_inputs(), options=engine.RunOptions(profile=True)).profile
print(any(step.kernel for step in steps), "numba" in sys.modules)
"""


@dataclass
class Container:
    process: subprocess.Popen[bytes]
    """Ends with the server's own status."""
    enter: list[str]
    """Runs the command that follows it in the container, as the image's user."""
    terminate: list[str]
    """Sends SIGTERM to its first process."""

    def python(self, code: str) -> str:
        return output_of(*self.enter, "python", "-c", code)


class Docker:
    name = "docker"

    def config(self, image: str) -> Any:
        return json.loads(output_of("docker", "image", "inspect", image))[0]["Config"]

    def build(self, *arguments: object) -> None:
        subprocess.run(["docker", "build", *map(str, arguments)], check=True)

    @contextmanager
    def run(
        self, image: str, port: int, mounts: Mapping[str, Path], log: Path
    ) -> Iterator[Container]:
        name = f"tenserve-check-{secrets.token_hex(4)}"
        options = ["--rm", "--read-only", "--cpus=1", f"--memory={MEMORY}", f"--name={name}"]
        options += [f"--publish=127.0.0.1:{port}:8000"]
        options += [f"--volume={source}:{target}" for target, source in mounts.items()]
        try:
            with running("docker", "run", *options, image, log=log) as process:
                yield Container(process, ["docker", "exec", name], ["docker", "stop", name])
        finally:
            subprocess.run(["docker", "rm", "--force", name], capture_output=True)


class Buildah:
    """buildah has no way to run an image's own command, so this does what a runtime would.

    The limits are only written into the files where a cgroup shows them. Nothing enforces them.
    """

    name = "buildah"

    def config(self, image: str) -> Any:
        facts = json.loads(output_of("buildah", "inspect", "--type=image", image))
        return facts["Docker"]["config"]

    def build(self, *arguments: object) -> None:
        subprocess.run(["buildah", "build", "--format=docker", *map(str, arguments)], check=True)

    @contextmanager
    def run(
        self, image: str, port: int, mounts: Mapping[str, Path], log: Path
    ) -> Iterator[Container]:
        config, container = self.config(image), output_of("buildah", "from", "--pull=never", image)
        try:
            root = output_of("buildah", "mount", container)
            limits = Path(root, "sys/fs/cgroup")
            limits.mkdir(parents=True)
            (limits / "cpu.max").write_text("100000 100000\n")
            (limits / "memory.max").write_text(f"{MEMORY}\n")

            variables = [*config["Env"], "TENSERVE_HOST=127.0.0.1", f"TENSERVE_PORT={port}"]
            enter = ["chroot", f"--userspec={config['User']}", root, "env", "-i", *variables]
            steps = [
                ["mount", "--bind", "--read-only", root, root],
                ["mount", "--types=proc", "proc", f"{root}/proc"],
                *(["mount", "--bind", str(path), root + target] for target, path in mounts.items()),
                ["exec", *enter, *config["Entrypoint"], *config["Cmd"]],
            ]
            namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
            script = " && ".join(map(shlex.join, steps))
            with running(*namespaces, "sh", "-c", script, log=log) as process:
                mounted = ["nsenter", f"--target={process.pid}", "--mount"]
                first = ["sh", "-c", f"kill $(cat /proc/{process.pid}/task/*/children)"]
                yield Container(process, [*mounted, *enter], first)
        finally:
            output_of("buildah", "rm", container)


def check_demo(tool: Docker | Buildah, image: str, work: Path) -> None:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tool.run(image, port, {}, work / "demo.log") as container:
        wait_until_ready(url)
        request = json.loads((ROOT / "app/tenserve/demo/request.json").read_text())
        answer = httpx.post(f"{url}/v2/models/digits/predict", json=request).json()
        check(answer["outputs"]["digit"] == [7], "with nothing mounted, it serves the demo")
        size = output_of(*container.enter, "sh", "-c", "du -smx / 2>/dev/null | cut -f1")
        print(f"the image unpacks to {size} MiB")


def check_mounted_model(tool: Docker | Buildah, image: str, model: Mlp, work: Path) -> None:
    port, cache, log = free_port(), work / "cache", work / "mounted.log"
    url = f"http://127.0.0.1:{port}"
    cache.mkdir()
    cache.chmod(0o777)
    with tool.run(image, port, {"/models": work / "models", CACHE: cache}, log) as container:
        wait_until_ready(url)
        check(model.is_served_at(url), "it answers from a mounted model")
        status = container.python("print(open('/proc/1/status').read())")
        check(f"Uid:\t{USER}\t" in status and "tenserve" in status, f"process 1 is it, as {USER}")
        check(
            container.python("import os; print(os.statvfs('/').f_flag & os.ST_RDONLY)") == "1",
            "the root is read-only",
        )
        check(any(cache.iterdir()), "it fills the cache volume")
        check(
            container.python(ON_KERNELS) == "True False",
            "a model runs on the kernels that were compiled into it, without numba",
        )
        threads = container.python("import tenserve_engine as e; print(e.available_threads())")
        check(threads == "1", "the budget for one CPU is one thread")
        budget = container.python("import tenserve; print(int(tenserve.Settings().max_run_memory))")
        check(int(budget) == MEMORY // 4, "a run may take a quarter of the memory limit")
        check(
            container.python("import ctypes; print(ctypes.CDLL('libgomp.so.1'))"), "it has libgomp"
        )

        health = tool.config(image)["Healthcheck"]["Test"][1:]
        check(
            subprocess.run([*container.enter, *health]).returncode == 0, "its health check passes"
        )
        # Only the image's user may delete what it wrote there.
        container.python(f"import shutil; shutil.rmtree('{CACHE}', ignore_errors=True)")
        output_of(*container.terminate)
        check(container.process.wait(30) == 0, "SIGTERM ends it with status 0")


def check_built_in_model(tool: Docker | Buildah, image: str, model: Mlp, work: Path) -> None:
    port, log = free_port(), work / "built-in.log"
    url = f"http://127.0.0.1:{port}"
    with tool.run(image, port, {}, log) as container:
        wait_until_ready(url)
        check(model.is_served_at(url), "an image with a model built in answers from it")
        maps = container.python("print(open('/proc/1/maps').read())")
        warned = "cannot write" in log.read_text()
        check(CACHE in maps and not warned, "it needs only the cache that its build filled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", choices=["docker", "buildah"], default="docker")
    parser.add_argument("--base", help="a base image other than the Dockerfile's own")
    arguments = parser.parse_args()
    tool = Docker() if arguments.tool == "docker" else Buildah()
    image, with_model = "localhost/tenserve-check", "localhost/tenserve-check-with-model"

    # The image's user must be able to read what is mounted.
    os.umask(0o022)
    with TemporaryDirectory() as folder:
        work, model = Path(folder), Mlp()
        base = [f"--build-arg=BASE={arguments.base}"] if arguments.base else []
        tool.build(*base, f"--tag={image}", ROOT)
        recipe = f"--file={ROOT}/deploy/with-models.Dockerfile"
        models = model.write(work / "models")
        tool.build(recipe, f"--build-arg=IMAGE={image}", f"--tag={with_model}", models)

        check_demo(tool, image, work)
        check_mounted_model(tool, image, model, work)
        check_built_in_model(tool, with_model, model, work)
    output_of(tool.name, "rmi", with_model, image)


if __name__ == "__main__":
    main()
