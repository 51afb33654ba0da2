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

from tenserve_engine import available_memory, parse_size

_MIB = 2**20
_KEYS = ("api_key", "admin_key")


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [os.fspath(value)] if isinstance(value, os.PathLike) else value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _as_key(value: Any) -> Any:
    """Keys that come from files end in a newline, which no header can carry."""
    key = value.get_secret_value() if isinstance(value, SecretStr) else value
    if isinstance(key, str) and not (key := key.strip()):
        raise ValueError("it is set but empty; give it a key, or unset it to run without one")
    return key


_Names = Annotated[list[Annotated[str, BeforeValidator(_as_text)]], BeforeValidator(_as_list)]
_Key = Annotated[SecretStr, BeforeValidator(_as_key)]
Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_as_size)]


def _quarter_of_memory(at_most: int) -> ByteSize:
    """A quarter of the machine's memory, or of the container's if that is less."""
    return ByteSize(min(available_memory() // 4, at_most))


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
    max_run_memory: Size = Field(
        default_factory=lambda: _quarter_of_memory(4096 * _MIB),
        description="Memory for all runs together: a quarter of what there is, up to 4 GiB.",
    )
    max_kv_cache: Size = Field(
        default_factory=lambda: _quarter_of_memory(1024 * _MIB),
        description="Key/value cache of each generating model: a quarter of memory, up to 1 GiB.",
    )
    max_output_size: Size = Field(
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
    lazy: bool = Field(default=False, description="Load each model on its first request.")
    max_model_memory: Size | None = Field(
        default=None, description="Unload the least recently used models to keep within this."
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
    custom_ops: str | None = Field(
        default=None, description="A Python module, or .py file, whose CUSTOM_OPS adds operators."
    )
    kernels: bool = Field(default=True, description="Use compiled kernels, not numpy alone.")
    strict_readiness: bool = Field(
        default=False, description="Be ready only if every model loads and passes its warm-up."
    )
    threads: int | None = Field(
        default=None, ge=1, description="Threads for inference: by default, all."
    )

    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port; 0 takes any free one.")
    grpc_port: int | None = Field(
        default=None, ge=0, le=65535, description="Also serve gRPC, on this port; 0 takes any."
    )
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

    max_body_size: Size = Field(
        default=ByteSize(64 * _MIB), description="Largest request body, before and after gzip."
    )
    max_pending_bytes: Size = Field(
        default_factory=lambda: _quarter_of_memory(512 * _MIB),
        description="Memory for all requests in progress: a quarter of it, up to 512 MiB.",
    )
    max_json_depth: int = Field(
        default=64, ge=4, le=256, description="Deepest nesting in a JSON body."
    )
    read_timeout: float = Field(
        default=30, gt=0, description="Seconds that a client has to send its headers, and its body."
    )
    keep_alive: int = Field(
        default=75, gt=0, description="Seconds that an idle connection is kept open."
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
        """Add the variables. pydantic-settings could, but its import adds a tenth to the start."""
        variables = {name: os.environ.get(f"TENSERVE_{name.upper()}") for name in cls.model_fields}
        # An empty variable counts as unset, but an empty secret must not open the server.
        values = {
            name: value
            for name, value in variables.items()
            if value or (value is not None and name in _KEYS)
        }
        return values | given


def explain(error: ValidationError) -> str:
    """One line that names each bad setting and what is wrong with it."""
    problems = (
        (
            ".".join(map(str, problem["loc"])),
            problem["type"],
            problem["msg"].removeprefix("Value error, "),
        )
        for problem in error.errors()
    )
    return "; ".join(
        f"{name}: {'there is no such setting' if kind == 'extra_forbidden' else message}"
        for name, kind, message in problems
    )
