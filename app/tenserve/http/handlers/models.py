"""What a model is: its metadata, statistics, nodes and an example."""

import asyncio
from bisect import bisect_left
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, Struct

from tenserve.errors import InvalidRequest, NotFound
from tenserve.http.exchange import Exchange, Reply
from tenserve.protocol import descriptions
from tenserve.protocol.examples import example_inputs
from tenserve.serving.budget import size_of
from tenserve.serving.model import ServedModel
from tenserve.serving.service import Service
from tenserve_engine import InputError

_Index = Annotated[int, Meta(ge=0, le=2**31)]


class ModelNames(TypedDict):
    models: list[str]


class NodeQuery(Struct):
    kind: Literal["operator", "value", "constant", ""] = ""
    op: Annotated[str, Meta(description="An operator type, such as MatMul.")] = ""
    name: Annotated[str, Meta(description="Part of a node's name.")] = ""
    search: Annotated[str, Meta(description="Part of a name or of an operator type.")] = ""
    parent: Annotated[_Index | None, Meta(description="The operator that holds the nodes.")] = None
    subgraph: Annotated[str, Meta(description="The attribute that holds them.")] = ""
    offset: _Index = 0
    around: Annotated[_Index | None, Meta(description="Give the page with this id instead.")] = None
    limit: Annotated[int, Meta(ge=0, le=1000)] = 100


class NodePage(TypedDict):
    total: int
    offset: int
    nodes: list[dict[str, Any]]


class ExampleQuery(Struct):
    dim: Annotated[list[str], Meta(description="NAME=SIZE, for an open dimension.")] = []


async def names(service: Service, _: Exchange) -> ModelNames:
    """The models that are ready."""
    return {"models": service.catalog.names()}


async def metadata(service: Service, exchange: Exchange) -> descriptions.ModelMetadata:
    """The signature, the batching verdict, and what the file says of itself."""
    async with service.lease(*exchange.model_address) as model:
        versions = list(map(str, service.catalog.versions(model.name)))
        return descriptions.metadata_of(model, versions)


async def configuration(service: Service, exchange: Exchange) -> descriptions.ModelConfiguration:
    """The model as Triton's clients expect to see it."""
    async with service.lease(*exchange.model_address) as model:
        return descriptions.configuration_of(model)


async def statistics(service: Service, exchange: Exchange) -> descriptions.Statistics:
    """Counts since the server started: of one version, or of all that are ready."""
    address = exchange.path_parameters
    return descriptions.statistics_of_all(service, address.get("name"), address.get("version"))


async def nodes(service: Service, exchange: Exchange) -> NodePage:
    """A page of the file's operators, values and constants."""
    async with service.lease(*exchange.model_address) as model:
        return await asyncio.to_thread(_node_page, model, exchange.query(NodeQuery))


async def node(service: Service, exchange: Exchange) -> dict[str, Any]:
    """One operator, value or constant."""
    text = exchange.path_parameters["id"]
    if not text.removeprefix("-").isdecimal() or len(text) > 30:
        raise InvalidRequest(f"a node's id is a number, not {text!r:.60}")
    async with service.lease(*exchange.model_address) as model:
        return await asyncio.to_thread(_node, model, int(text))


async def example(service: Service, exchange: Exchange) -> Reply:
    """A body for /predict, with made-up inputs."""
    dims = {}
    for name, _, size in (text.rpartition("=") for text in exchange.query(ExampleQuery).dim):
        if not (name and size.isdecimal() and len(size) < 10):
            raise InvalidRequest("each dim must have the form NAME=SIZE")
        dims[name] = int(size)
    async with service.lease(*exchange.model_address) as model:
        try:
            inputs = await asyncio.to_thread(example_inputs, model, dims)
        except InputError as error:
            raise InvalidRequest(str(error)) from None
    exchange.hold.reserve(size_of(inputs.values()))
    return Reply.json({"inputs": inputs}, large=True)


def _node_page(model: ServedModel, query: NodeQuery) -> NodePage:
    found = model.engine.nodes.find(
        kind=query.kind,
        op=query.op,
        name=query.name,
        search=query.search,
        parent=query.parent,
        subgraph=query.subgraph,
    )
    offset, limit = query.offset, query.limit
    if query.around is not None and limit:
        place = bisect_left(found, query.around, key=lambda node: node.id)
        offset = min(place, max(len(found) - 1, 0)) // limit * limit
    page = [node.to_json() for node in found[offset : offset + limit]]
    return {"total": len(found), "offset": offset, "nodes": page}


def _node(model: ServedModel, id: int) -> dict[str, Any]:
    everything = model.engine.nodes
    if not 0 <= id < len(everything):
        raise NotFound(f"model {model.name!r} has nodes 0 to {len(everything) - 1}, not {id}")
    return everything[id].to_json()
