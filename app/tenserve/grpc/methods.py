"""The one table of methods, and what every call goes through: access, errors and its bytes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.message_factory import GetMessageClass

from tenserve.errors import unsupported_extension
from tenserve.grpc import handlers, inference
from tenserve.grpc.bursts import Bursts
from tenserve.grpc.rpc import Rpc
from tenserve.grpc.schema import HEALTH, INFERENCE
from tenserve.serving.access import Permission
from tenserve.serving.service import Service

Handler = Callable[[Service, Rpc], Awaitable[bytes | None]]
"""Reads its call, and returns the reply or writes a stream of them."""
FieldsHandler = Callable[[Service, Rpc, Any], Awaitable[handlers.Fields]]

OPEN, API, ADMIN = Permission.OPEN, Permission.API, Permission.ADMIN

_WITH_FIELDS: dict[str, tuple[Permission, FieldsHandler]] = {
    "Check": (OPEN, handlers.check_health),
    "ServerLive": (OPEN, handlers.server_live),
    "ServerReady": (OPEN, handlers.server_ready),
    "ModelReady": (OPEN, handlers.model_ready),
    "ServerMetadata": (API, handlers.server_metadata),
    "ModelMetadata": (API, handlers.model_metadata),
    "ModelConfig": (API, handlers.model_config),
    "ModelStatistics": (API, handlers.model_statistics),
    "RepositoryIndex": (API, handlers.index),
    "RepositoryModelLoad": (ADMIN, handlers.load),
    "RepositoryModelUnload": (ADMIN, handlers.unload),
}
_EXTENSION_BY_UNSUPPORTED_METHOD = {
    "TraceSetting": "trace",
    "LogSettings": "logging",
    **{
        f"{kind}SharedMemory{action}": f"{kind.lower()}_shared_memory"
        for kind in ("System", "Cuda")
        for action in ("Status", "Register", "Unregister")
    },
}


def method_handlers(service: Service) -> Iterator[grpc.GenericRpcHandler]:
    """grpcio's handlers for all the methods.

    Each is declared to take a stream, which is the same on the wire. grpcio then leaves the reading
    to us, so a caller without a key is refused before its message is buffered, and one that stalls
    meets the read timeout.
    """
    with_bytes: dict[str, tuple[Permission, Handler]] = {
        "ModelInfer": (API, partial(inference.infer, Bursts())),
        "ModelStreamInfer": (API, inference.stream_infer),
        "Watch": (OPEN, handlers.watch_health),
    }
    for described in (INFERENCE, HEALTH):
        table = {}
        for method in described.methods:
            if method.name in with_bytes:
                permission, handler = with_bytes[method.name]
            else:
                permission, inner = _WITH_FIELDS[method.name]
                handler = partial(_with_fields, method, inner)
            serve = _served(service, f"{described.full_name}/{method.name}", permission, handler)
            table[method.name] = (
                grpc.stream_stream_rpc_method_handler(serve)
                if method.server_streaming
                else grpc.stream_unary_rpc_method_handler(serve)
            )
        yield grpc.method_handlers_generic_handler(described.full_name, table)
    refusals = {
        name: grpc.stream_unary_rpc_method_handler(
            _served(service, f"{INFERENCE.full_name}/{name}", API, partial(_unsupported, extension))
        )
        for name, extension in _EXTENSION_BY_UNSUPPORTED_METHOD.items()
    }
    yield grpc.method_handlers_generic_handler(INFERENCE.full_name, refusals)


def _served(
    service: Service, method: str, permission: Permission, handler: Handler
) -> Callable[..., Awaitable[bytes | None]]:
    async def serve(_: object, context: grpc.aio.ServicerContext) -> bytes | None:
        rpc = Rpc(service, method, context)
        context.add_done_callback(rpc.close)
        try:
            service.access.require(rpc, permission)
            return await handler(service, rpc)
        except Exception as cause:
            rpc.end_call(rpc.refusal(cause))
            return None
        except asyncio.CancelledError:
            rpc.refusal(rpc.cancellation())
            raise

    return serve


async def _with_fields(method: Any, handler: FieldsHandler, service: Service, rpc: Rpc) -> bytes:
    asked = rpc.parse(GetMessageClass(method.input_type), await rpc.read())
    fields = await handler(service, rpc, asked)
    # The descriptions also have fields of our own, for which the protocol has no number.
    reply = GetMessageClass(method.output_type)()
    return json_format.ParseDict(dict(fields), reply, True).SerializeToString()


async def _unsupported(extension: str, *_: object) -> None:
    raise unsupported_extension(extension)
