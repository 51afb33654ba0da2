"""The calls other than inference. Each takes a message, and returns its reply's fields."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from tenserve.errors import ServiceError
from tenserve.grpc.rpc import Rpc
from tenserve.grpc.schema import HEALTH_PACKAGE
from tenserve.grpc.tensors import parameter_values
from tenserve.protocol import descriptions
from tenserve.protocol.parameters import control_version
from tenserve.serving.service import Service
from tenserve.wire.protobuf import message_class

Fields = Mapping[str, Any]

_WATCH_SECONDS = 0.2


async def server_live(*_: object) -> Fields:
    return {"live": True}


async def server_ready(service: Service, *_: object) -> Fields:
    return {"ready": _passes(service.check_ready)}


async def model_ready(service: Service, _: Rpc, asked: Any) -> Fields:
    return {"ready": _passes(service.check_model_ready, asked.name, asked.version or None)}


async def check_health(service: Service, *_: object) -> Fields:
    """Readiness, whatever service is named, as in Triton."""
    return {"status": "SERVING" if _passes(service.check_ready) else "NOT_SERVING"}


async def watch_health(service: Service, rpc: Rpc) -> None:
    """Readiness and each change of it, until the server stops."""
    response, told = message_class("HealthCheckResponse", HEALTH_PACKAGE), None
    while True:
        is_last = service.stopping
        if (health := await check_health(service)) != told:
            await rpc.context.write(response(**health).SerializeToString())
            told = health
        if is_last:
            return
        await asyncio.sleep(_WATCH_SECONDS)


async def server_metadata(*_: object) -> Fields:
    return descriptions.server_metadata()


async def model_metadata(service: Service, _: Rpc, asked: Any) -> Fields:
    async with service.lease(asked.name, asked.version or None) as model:
        versions = list(map(str, service.catalog.versions(model.name)))
        return descriptions.metadata_of(model, versions)


async def model_config(service: Service, _: Rpc, asked: Any) -> Fields:
    async with service.lease(asked.name, asked.version or None) as model:
        return {"config": descriptions.configuration_of(model)}


async def model_statistics(service: Service, _: Rpc, asked: Any) -> Fields:
    return descriptions.statistics_of_all(service, asked.name or None, asked.version or None)


async def index(service: Service, _: Rpc, asked: Any) -> Fields:
    return {"models": await descriptions.index_of(service, only_ready=asked.ready)}


async def load(service: Service, rpc: Rpc, asked: Any) -> Fields:
    # As over HTTP, it is finished even if its caller hangs up.
    await asyncio.shield(service.load(*_controlled(asked), rpc))
    return {}


async def unload(service: Service, rpc: Rpc, asked: Any) -> Fields:
    await asyncio.shield(service.unload(*_controlled(asked), rpc))
    return {}


def _controlled(asked: Any) -> tuple[str, str | None]:
    # KServe's messages have the model's name in the field where Triton's have the repository's.
    name = asked.model_name or asked.repository_name
    return name, control_version(parameter_values(asked.parameters))


def _passes(check: Callable[..., None], *arguments: object) -> bool:
    try:
        check(*arguments)
    except ServiceError:
        return False
    return True
