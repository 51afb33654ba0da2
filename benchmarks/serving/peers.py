"""Starts the other servers. Each serves one model, named `model`."""

import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks.serving.processes import HOST, Running, running
from tenserve.wire.datatypes import Array, datatype_of


def fastapi(model: Path) -> AbstractContextManager[Running]:
    application = "benchmarks.serving.fastapi_peer:app"
    options = ["--host", HOST, "--port", "PORT", "--no-access-log"]
    return running([sys.executable, "-m", "uvicorn", application, *options], {"MODEL": str(model)})


@contextmanager
def triton(
    environment: Path, model: Path, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> Iterator[Running]:
    """`environment` has nvidia-pytriton and onnxruntime, for the Python that runs this."""
    version = sysconfig.get_python_version()
    packages = environment / "lib" / f"python{version}" / "site-packages"
    home = packages / "pytriton" / "tritonserver"
    with tempfile.TemporaryDirectory() as scratch:
        backends, folder = Path(scratch, "backends"), Path(scratch, "models", "model")
        shutil.copytree(home / "backends", backends)
        for stub in (home / "python_backend_stubs" / version).iterdir():
            shutil.copy(stub, backends / "python")
        (folder / "1").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "1" / "model.py")
        (folder / "config.pbtxt").write_text(
            'backend: "python" max_batch_size: 32 dynamic_batching {}\n'
            "instance_group { kind: KIND_CPU }\n"
            + "".join(_declaration("input", *tensor) for tensor in inputs.items())
            + "".join(_declaration("output", *tensor) for tensor in outputs.items())
        )
        command = [
            home / "bin" / "tritonserver",
            *("--model-repository", folder.parent, "--backend-directory", backends),
            *("--http-address", HOST, "--http-port", "PORT"),
            *("--grpc-address", HOST, "--grpc-port", "GRPC_PORT", "--allow-metrics=false"),
        ]
        env = {
            "MODEL": str(model),
            "PATH": f"{environment / 'bin'}:/usr/bin:/bin",
            "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:"
            f"{packages / 'nvidia_pytriton.libs'}",
        }
        with running(command, env) as server:
            yield server


def _declaration(role: str, name: str, example: Array) -> str:
    dims = list(example.shape[1:]) or "[1] reshape { shape: [] }"
    return (
        f'{role} {{ name: "{name}" data_type: TYPE_{datatype_of(example.dtype)} dims: {dims} }}\n'
    )
