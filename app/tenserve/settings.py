"""The server's settings. Each is a flag of `tenserve serve` and a `TENSERVE_*` variable."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    model_validator,
)

_MIB = 2**20


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [os.fspath(value)] if isinstance(value, os.PathLike) else value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _stripped(value: Any) -> Any:
    """Keys that come from files end in a newline, which no header can carry."""
    return value.strip() if isinstance(value, str) else value


_Names = Annotated[list[Annotated[str, BeforeValidator(_as_text)]], BeforeValidator(_as_list)]
_Key = Annotated[SecretStr, Field(min_length=1), BeforeValidator(_stripped)]
_Size = Annotated[ByteSize, Field(gt=0)]


def _quarter_of_memory(at_most: int) -> ByteSize:
    """A quarter of the machine's memory, or of the container's if that is less."""
    sizes = [at_most * 4]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    groups = {Path()}
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.update([group, *group.parents])
    root = Path("/sys/fs/cgroup")
    for group in groups:
        files = root / group / "memory.max", root / "memory" / group / "memory.limit_in_bytes"
        sizes += [int(text) for text in map(_read, files) if text.isdigit()]
    return ByteSize(min(sizes) // 4)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


class ModelLimits(BaseModel):
    """The settings that a model's own TOML file may override."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    batching: bool = Field(default=True, description="Merge requests where that is proved safe.")
    max_batch_size: int = Field(default=1024, ge=1, description="Most rows in one run.")
    max_batch_ms: float = Field(
        default=200, gt=0, description="Keep batches small enough to run in about this time."
    )
    batch_delay_ms: float = Field(
        default=0, ge=0, description="Wait this long for a batch to fill."
    )
    max_queue_size: int = Field(
        default=1024, ge=1, description="Most requests waiting for one model."
    )
    max_queue_ms: float = Field(
        default=500,
        gt=0,
        description="Under overload, refuse a request that would wait longer.",
    )
    run_timeout: float = Field(default=60, gt=0, description="Seconds that one run may take.")
    max_run_memory: _Size = Field(
        default_factory=lambda: _quarter_of_memory(4096 * _MIB),
        description="Memory that one run may use: a quarter of what there is, up to 4 GiB.",
    )
    max_output_size: _Size = Field(
        default=ByteSize(256 * _MIB), description="Largest total of one request's output tensors."
    )


class Settings(ModelLimits):
    """Arguments win over `TENSERVE_*` variables, which win over the defaults."""

    model_config = ConfigDict(hide_input_in_errors=True, frozen=True)

    models: _Names = Field(
        default=[], description="Files, folders or hf:// addresses, or NAME=PATH."
    )
    default_models: Path | None = Field(
        default=None,
        description="The folder to serve when no path is given, if it holds any model.",
    )
    watch: bool = Field(default=False, description="Load models when their files appear or change.")
    watch_interval: float = Field(
        default=1, gt=0, description="Seconds between looks at the files."
    )
    frozen_reason: str | None = Field(
        default=None, description="Turn load and unload off, and give callers this reason."
    )
    snapshot: bool = Field(
        default=True,
        description="Serve a copy of each file, so that changing the file does no harm.",
    )
    cache_dir: Path | None = Field(
        default=None, description="Where snapshots, prepared weights and compiled kernels are kept."
    )
    allowed_ops: _Names = Field(default=[], description="Load only models made of these operators.")
    threads: int | None = Field(
        default=None, ge=1, description="Threads for inference: by default, all."
    )

    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port; 0 takes any free one.")
    ssl_certfile: FilePath | None = Field(
        default=None, description="Serve HTTPS with this certificate."
    )
    ssl_keyfile: FilePath | None = Field(default=None, description="The certificate's private key.")
    ssl_ca_certs: FilePath | None = Field(
        default=None, description="Require client certificates that these authorities signed."
    )
    api_key: _Key | None = Field(default=None, description="The key for inference and metadata.")
    admin_key: _Key | None = Field(
        default=None, description="The key for load, unload, weights and intermediate values."
    )
    cors_origins: _Names = Field(
        default=[], description="Web origins that may call the server, or *."
    )

    max_body_size: _Size = Field(
        default=ByteSize(64 * _MIB), description="Largest request body, before and after gzip."
    )
    max_pending_bytes: _Size = Field(
        default_factory=lambda: _quarter_of_memory(512 * _MIB),
        description="Memory for all requests in progress: a quarter of it, up to 512 MiB.",
    )
    max_json_depth: int = Field(
        default=64, ge=4, le=256, description="Deepest nesting in a JSON body."
    )
    read_timeout: float = Field(
        default=30, gt=0, description="Seconds that a client has to send its headers, and its body."
    )
    shutdown_delay: float = Field(
        default=0, ge=0, description="Seconds to keep serving, though not ready, after SIGTERM."
    )
    grace_period: float = Field(
        default=25, ge=0, description="Seconds that admitted requests have to finish at shutdown."
    )

    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least severe level to log."
    )
    log_format: Literal["text", "json"] = Field(
        default="text", description="The form of log lines."
    )
    access_log: bool = Field(default=False, description="Log every request.")

    @model_validator(mode="before")
    @classmethod
    def _with_environment(cls, given: dict[str, Any]) -> dict[str, Any]:
        """pydantic-settings would do this too, but importing it adds a tenth to the start."""
        variables = {name: os.environ.get(f"TENSERVE_{name.upper()}") for name in cls.model_fields}
        return {name: value for name, value in variables.items() if value} | given


def explain(error: ValidationError) -> str:
    """One line that names each bad setting and what is wrong with it."""
    problems = (
        (".".join(map(str, problem["loc"])), problem["type"], problem["msg"])
        for problem in error.errors()
    )
    return "; ".join(
        f"{name}: {'there is no such setting' if kind == 'extra_forbidden' else message}"
        for name, kind, message in problems
    )
