"""The path of an inference request: read, decode, schedule, encode."""

import asyncio
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

from tenserve.errors import InvalidRequest, ServiceError
from tenserve.http import forms
from tenserve.http.access import Access
from tenserve.http.exchange import WINDOW_BITS, Exchange, Reply
from tenserve.http.forms import Question
from tenserve.serving.model import ServedModel
from tenserve.serving.scheduling.dispatcher import Scheduler
from tenserve.serving.scheduling.joining import answer_of, size_of
from tenserve.serving.scheduling.tickets import Call, Ticket
from tenserve.settings import Settings
from tenserve.wire.values import list_names
from tenserve_engine import InputError

# Up to these sizes, about a millisecond's work, codecs run on the event loop.
_LARGE_BODY = 2**18
_LARGE_OUTPUT = 2**17


class Form(NamedTuple):
    decode: Callable[[bytes, Exchange, ServedModel, int], Question]
    encode: Callable[[Question, ServedModel, dict[str, Any], dict[str, Any], bool], Reply]


FORMS = {
    "infer": Form(forms.decode_infer, forms.encode_infer),
    "predict": Form(forms.decode_predict, forms.encode_predict),
}


class Inference:
    def __init__(self, settings: Settings, access: Access, scheduler: Scheduler) -> None:
        self._max_depth = settings.max_json_depth
        self._access = access
        self._scheduler = scheduler

    async def answer(self, exchange: Exchange, model: ServedModel, form: Form) -> Reply:
        statistics = model.statistics
        try:
            model.check_room()
            question, call = await self._decode(exchange, model, form)
            if call.inspects:
                await self._check_inspection(exchange, model, call)
            elif not call.inputs.keys() >= model.required_inputs:
                missing = [s for s in model.inputs if s.name not in call.inputs]
                needed = ", ".join(f"{s.name!r} ({s})" for s in missing if s.kind != "optional")
                raise InvalidRequest(f"missing input {needed}; got {list(call.inputs)}")
            ticket = await self._scheduler.run(model, call, exchange.caller_gone)
            answered = time.monotonic()
            if ticket.output_bytes > _LARGE_OUTPUT:
                reply = await asyncio.to_thread(_encode, exchange, model, form, question, ticket)
            else:
                reply = _encode(exchange, model, form, question, ticket)
        except Exception as error:
            reason = error.reason if isinstance(error, ServiceError) else ServiceError.reason
            statistics.count_failure(reason, time.monotonic() - exchange.started)
            raise
        statistics.count_success(ticket, exchange.started, answered)
        return reply

    async def _decode(
        self, exchange: Exchange, model: ServedModel, form: Form
    ) -> tuple[Question, Call]:
        body = await exchange.read_body()
        is_large = len(body) > _LARGE_BODY
        if is_large:
            question = await asyncio.to_thread(form.decode, body, exchange, model, self._max_depth)
            exchange.hold(max(size_of(question.inputs.values()) - len(body), 0))
        else:
            question = form.decode(body, exchange, model, self._max_depth)
        return question, _call(exchange, model, question, is_large)

    async def _check_inspection(self, exchange: Exchange, model: ServedModel, call: Call) -> None:
        """The engine itself says which inputs such a call lacks."""
        if inner := sorted(call.outputs - model.output_names):
            try:
                await asyncio.to_thread(lambda: [model.engine.spec(name) for name in inner])
            except InputError as error:
                outputs = list_names(model.engine.outputs)
                raise InvalidRequest(f"{error!s:.500} (the outputs are {outputs})") from None
            self._access.check_admin(exchange, "asking for weights or intermediate values")


def _call(exchange: Exchange, model: ServedModel, question: Question, is_large: bool) -> Call:
    parameters = question.parameters
    if parameters.sequence_id:
        raise InvalidRequest("the sequence extension is not supported; send the state as an input")
    call = Call(question.inputs, model.output_names, is_large=is_large)
    if question.outputs:
        call.outputs = frozenset(question.outputs)
        call.inspects = not call.outputs <= model.output_names
    if parameters.priority:
        call.priority = parameters.priority
    if parameters.timeout:
        call.deadline = exchange.started + parameters.timeout / 1e6
    if parameters.profile or parameters.trace_nan:
        call.inspects, call.profile, call.trace_nan = True, parameters.profile, parameters.trace_nan
    return call


def _encode(
    exchange: Exchange, model: ServedModel, form: Form, question: Question, ticket: Ticket
) -> Reply:
    result = answer_of(ticket, model.engine.batching)
    reports: dict[str, Any] = {}
    if ticket.call.profile:
        nodes = [asdict(step) for step in result.profile or ()]
        reports["profile"] = {"seconds": ticket.computed, "nodes": nodes}
    if ticket.call.trace_nan:
        reports["first_nan"] = result.first_nan and asdict(result.first_nan)
    values = {name: result[name] for name in question.outputs} if question.outputs else result
    reply = form.encode(question, model, values, reports, ticket.output_bytes > _LARGE_OUTPUT)
    offer = exchange.headers.get(b"accept-encoding")
    return _compressed(reply, offer) if offer else reply


def _compressed(reply: Reply, offer: bytes) -> Reply:
    """Compress for a client that names one encoding.

    Most libraries offer several out of habit. Compressing for them would take longer than many
    models do, so a list counts only if it rules out `identity`.
    """
    weights = dict(
        part.partition(b";")[::2] for part in offer.lower().replace(b" ", b"").split(b",")
    )
    refused = {name for name, weight in weights.items() if weight.rstrip(b"0.") == b"q="}
    accepted = [name for name in weights if name in WINDOW_BITS and name not in refused]
    if not accepted or (len(weights) > 1 and b"identity" not in refused):
        return reply
    body = zlib.compress(reply.body, 1, WINDOW_BITS[accepted[0]])
    return Reply(body, (*reply.headers, (b"content-encoding", accepted[0])))
