"""Build the Dockerfile and run it: on a read-only root, with one CPU and 2 GiB, as its own user.

Run it with the development environment's Python. It takes ResNet-50 from the zoo, and the container
downloads MiniLM from the hub. With buildah, run it as root, and where there is no container
runtime, set BUILDAH_ISOLATION=chroot and STORAGE_DRIVER=vfs.
"""

import argparse
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
from support import ROOT, Mlp, check, free_port, output_of, running, wait_until_ready

import tenserve
import tenserve_engine

CACHE = "/var/cache/tenserve"
USER = 10001
MEMORY = 2 * 2**30
MINILM = "all-MiniLM-L6-v2"
PRODUCTS = {"Attention", "Conv", "Gemm", "Linear", "MatMul"}


@dataclass
class Container:
    url: str
    process: subprocess.Popen[bytes]
    """Ends with the server's own status."""
    enter: list[str]
    """Runs the command that follows it in the container, as the image's user."""
    terminate: list[str]
    """Sends SIGTERM to its first process."""

    def python(self, code: str) -> str:
        return output_of(*self.enter, "python", "-c", code)

    def read(self, path: str) -> str:
        return output_of(*self.enter, "cat", path)

    def empty_cache(self) -> None:
        """Only the image's user may delete what it wrote to the volume."""
        output_of(*self.enter, "find", CACHE, "-mindepth", 1, "-delete")


class Docker:
    name = "docker"

    def config(self, image: str) -> Any:
        return json.loads(output_of("docker", "image", "inspect", image))[0]["Config"]

    def build(self, *arguments: object) -> None:
        subprocess.run(["docker", "build", *map(str, arguments)], check=True)

    @contextmanager
    def run(
        self, image: str, mounts: Mapping[str, Path], log: Path, command: Sequence[str] = ()
    ) -> Iterator[Container]:
        name, port = f"tenserve-check-{secrets.token_hex(4)}", free_port()
        options = ["--rm", "--read-only", "--cpus=1", f"--memory={MEMORY}", f"--name={name}"]
        options += [f"--publish=127.0.0.1:{port}:8000"]
        options += [f"--volume={source}:{target}" for target, source in mounts.items()]
        try:
            with running("docker", "run", *options, image, *command, log=log) as process:
                wait_until_ready(url := f"http://127.0.0.1:{port}")
                yield Container(url, process, ["docker", "exec", name], ["docker", "stop", name])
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
        self, image: str, mounts: Mapping[str, Path], log: Path, command: Sequence[str] = ()
    ) -> Iterator[Container]:
        config, container = self.config(image), output_of("buildah", "from", "--pull=never", image)
        try:
            root, port = output_of("buildah", "mount", container), free_port()
            shutil.copy("/etc/resolv.conf", Path(root, "etc"))
            limits = Path(root, "sys/fs/cgroup")
            limits.mkdir(parents=True)
            (limits / "cpu.max").write_text("100000 100000\n")
            (limits / "memory.max").write_text(f"{MEMORY}\n")

            variables = [*config["Env"], "TENSERVE_HOST=127.0.0.1", f"TENSERVE_PORT={port}"]
            enter = ["chroot", f"--userspec={config['User']}", root, "env", "-i", *variables]
            steps = [
                ["mount", "--bind", "--read-only", root, root],
                ["mount", "--types=proc", "proc", f"{root}/proc"],
                ["mount", "--rbind", "/dev", f"{root}/dev"],
                *(["mount", "--bind", str(path), root + target] for target, path in mounts.items()),
                ["exec", *enter, *config["Entrypoint"], *(command or config["Cmd"])],
            ]
            namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
            script = " && ".join(map(shlex.join, steps))
            with running(*namespaces, "sh", "-c", script, log=log) as process:
                mounted = ["nsenter", f"--target={process.pid}", "--mount"]
                first = ["sh", "-c", f"kill $(cat /proc/{process.pid}/task/*/children)"]
                wait_until_ready(url := f"http://127.0.0.1:{port}")
                yield Container(url, process, [*mounted, *enter], first)
        finally:
            output_of("buildah", "rm", container)


Tool = Docker | Buildah


def empty_volume(folder: Path) -> Path:
    folder.mkdir()
    folder.chmod(0o777)
    return folder


def check_demo(tool: Tool, image: str, work: Path) -> None:
    with tool.run(image, {}, work / "demo.log") as container:
        request = json.loads((ROOT / "app/tenserve/demo/request.json").read_text())
        answer = httpx.post(f"{container.url}/v2/models/digits/predict", json=request).json()
        check(answer["outputs"]["digit"] == [7], "with nothing mounted, it serves the demo")
        size = output_of(*container.enter, "sh", "-c", "du -smx / 2>/dev/null | cut -f1")
        print(f"the image unpacks to {size} MiB")


def check_mounted_model(tool: Tool, image: str, model: Mlp, work: Path) -> None:
    cache = empty_volume(work / "cache")
    mounts = {"/models": work / "models", CACHE: cache}
    with tool.run(image, mounts, work / "mounted.log") as container:
        check(model.is_served_at(container.url), "it answers from a mounted model")
        status = container.read("/proc/1/status")
        check(f"Uid:\t{USER}\t" in status and "tenserve" in status, f"process 1 is it, as {USER}")
        check(
            container.python("import os; print(os.statvfs('/').f_flag & os.ST_RDONLY)") == "1",
            "the root is read-only",
        )
        check(any(cache.iterdir()), "it fills the cache volume")
        threads = container.python("import tenserve_engine as e; print(e.available_threads())")
        check(threads == "1", "the budget for one CPU is one thread")
        budget = container.python("import tenserve; print(int(tenserve.Settings().max_run_memory))")
        check(int(budget) == MEMORY // 4, "runs may take a quarter of the memory limit")
        check(
            container.python("import ctypes; print(ctypes.CDLL('libgomp.so.1'))"), "it has libgomp"
        )

        health = tool.config(image)["Healthcheck"]["Test"][1:]
        check(
            subprocess.run([*container.enter, *health]).returncode == 0, "its health check passes"
        )
        container.empty_cache()
        output_of(*container.terminate)
        check(container.process.wait(30) == 0, "SIGTERM ends it with status 0")


def check_built_in_model(tool: Tool, image: str, model: Mlp, work: Path) -> None:
    log = work / "built-in.log"
    with tool.run(image, {}, log) as container:
        check(model.is_served_at(container.url), "an image with a model built in answers from it")
        is_mapped = CACHE in container.read("/proc/1/maps")
        warned = "the cache folder" in log.read_text()
        check(is_mapped and not warned, "it needs only the cache that its build filled")


def check_real_models(tool: Tool, image: str, work: Path) -> None:
    """With an empty cache, ResNet-50 from a volume and MiniLM from the hub start on kernels."""
    sys.path.append(str(ROOT))
    from benchmarks.zoo.catalog import model_folder, read_cases

    zoo, models, cache = model_folder("resnet50"), work / "real", empty_volume(work / "real-cache")
    models.mkdir()
    resnet = shutil.copyfile(zoo / "model.onnx", models / "resnet50.onnx")
    mounts, command = (
        {"/models": models, CACHE: cache},
        ["serve", "/models", f"hf://Xenova/{MINILM}"],
    )
    with (
        tool.run(image, mounts, work / "real.log", command) as container,
        tenserve.Client(container.url) as client,
    ):
        for name in ("resnet50", MINILM):
            kernels = kernels_of_products(f"{container.url}/v2/models/{name}")
            check(kernels and all(kernels), f"{name}'s first run has all its products on kernels")
        compiled = any(cache.rglob("blob-*")) or "/numba/" in container.read("/proc/1/maps")
        check(not compiled, "no kernel was compiled, and numba was not imported")

        inputs = read_cases(zoo)["inputs"]
        (logits,) = client.infer("resnet50", inputs).values()
        in_numpy = tenserve_engine.load(resnet, optimize=False, kernels=False)
        (expected,) = in_numpy.run(inputs).values()
        check(np.allclose(logits, expected, atol=1e-3), "ResNet-50's logits are those of numpy")

        cat, kitten, taxes = client.embed(MINILM, ["A cat", "A kitten", "Taxes are due in April"])
        check(cat @ kitten > 0.7 > 0.2 > cat @ taxes, "MiniLM, from hf://, embeds texts by meaning")
        container.empty_cache()


def kernels_of_products(model_url: str) -> list[str | None]:
    """The kernel of each product, convolution and attention in a run of the model's example."""
    request = httpx.get(f"{model_url}/example", timeout=60).raise_for_status().json()
    request["parameters"] = {"profile": True}
    reply = httpx.post(f"{model_url}/predict", json=request, timeout=60).raise_for_status().json()
    return [step["kernel"] for step in reply["profile"]["nodes"] if step["op_type"] in PRODUCTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", choices=["docker", "buildah"], default="docker")
    parser.add_argument(
        "--build-arg", action="append", default=[], help="such as BASE=IMAGE; it may be repeated"
    )
    parser.add_argument("--image", help="check this image, and do not build the Dockerfile")
    arguments = parser.parse_args()
    tool = Docker() if arguments.tool == "docker" else Buildah()
    image = arguments.image or "localhost/tenserve-check"
    with_model = "localhost/tenserve-check-with-model"

    # The image's user must be able to read what is mounted.
    os.umask(0o022)
    with TemporaryDirectory() as folder:
        work, model = Path(folder), Mlp()
        if not arguments.image:
            build_arguments = [f"--build-arg={setting}" for setting in arguments.build_arg]
            tool.build(*build_arguments, f"--tag={image}", ROOT)
        models = model.write(work / "models")
        check_demo(tool, image, work)
        check_mounted_model(tool, image, model, work)
        check_real_models(tool, image, work)

        recipe = f"--file={ROOT}/deploy/with-models.Dockerfile"
        tool.build(recipe, f"--build-arg=IMAGE={image}", f"--tag={with_model}", models)
        check_built_in_model(tool, with_model, model, work)
    output_of(tool.name, "rmi", with_model, *([] if arguments.image else [image]))


if __name__ == "__main__":
    main()
