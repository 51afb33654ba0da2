"""The service as a Ray Serve application. `tenserve.ray_serve:build` is its import path."""

from collections.abc import Mapping
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve

from tenserve.errors import SetupError
from tenserve.http.app import Application, create_app
from tenserve.settings import Settings, explain

__all__ = ["build"]

_FROZEN = "on Ray Serve, the config file sets the models of every replica; change it and redeploy"
# Ray's own default of 5 would leave a replica nothing to batch.
_MAX_ONGOING_REQUESTS = 256


def build(args: Mapping[str, Any]) -> Any:
    """Replicas that each run the whole service. `args` holds settings by their field names."""
    given = dict(args)
    _settings(given)

    def replica_app() -> Application:
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        return create_app(_settings({"threads": max(int(cpus), 1), **given}))

    deployment = serve.deployment(name="tenserve", max_ongoing_requests=_MAX_ONGOING_REQUESTS)
    return deployment(serve.ingress(replica_app)()).bind()


def _settings(given: Mapping[str, Any]) -> Settings:
    # Callers come through Ray's proxy, so none may count as local.
    fields: dict[str, Any] = {"frozen_reason": _FROZEN, **given, "host": "0.0.0.0"}
    try:
        return Settings(**fields)
    except ValidationError as error:
        raise SetupError(explain(error)) from None
