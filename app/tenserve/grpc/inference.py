"""`ModelInfer`, and `ModelStreamInfer`, whose requests overlap so that they share batches."""

import asyncio
from functools import partial

from tenserve.errors import DeadlineExceeded, SlowSender
from tenserve.grpc.bursts import Bursts
from tenserve.grpc.rpc import Rpc
from tenserve.grpc.schema import INFER_RESPONSE
from tenserve.grpc.tensors import InferMessage, decode_request, encode_response, parse_request
from tenserve.protocol.inference import answer_request, is_quick
from tenserve.serving.service import Service
from tenserve.wire.protobuf import join_field, message_class

# A stream with this many requests unanswered is not read, which holds its sender back.
_MOST_UNANSWERED = 256

_StreamResponse = message_class("ModelStreamInferResponse")
# Protobuf merges messages that follow each other, so this may come before any answer.
_FINAL: bytes = _StreamResponse(
    infer_response={"parameters": {"triton_final_response": {"bool_param": True}}}
).SerializeToString()


async def infer(bursts: Bursts, service: Service, rpc: Rpc) -> bytes:
    return await _answer(service, rpc, parse_request(rpc, await bursts.join(rpc.read())))


async def stream_infer(service: Service, rpc: Rpc) -> None:
    await _Stream(service, rpc).run()


async def _answer(service: Service, rpc: Rpc, message: InferMessage) -> bytes:
    fields = message.fields
    async with service.request(fields.model_name, fields.model_version or None, rpc) as request:
        rpc.hold.reserve(message.size)
        request.set_timeout(rpc.timeout)
        quick = is_quick(request.model, message.size)
        try:
            decoded = await request.compute(decode_request, message, request, quick=quick)
            return await answer_request(request, decoded, encode_response, is_large=not quick)
        except asyncio.CancelledError:
            # The model's statistics should tell a deadline from a hang-up.
            if isinstance(cause := rpc.cancellation(), DeadlineExceeded):
                raise cause from None
            raise
        except Exception:
            has_run = request.model.pipeline or request.usage.last_answered
            rpc.may_have_advanced = bool(request.sequence and has_run)
            raise


class _Stream:
    """One stream. Answers go out when ready, but the steps of a sequence keep their order."""

    def __init__(self, service: Service, call: Rpc) -> None:
        self._service, self._call = service, call
        self._ends_on_error = call.headers.get(b"triton_grpc_error", b"").lower() == b"true"
        self._room = asyncio.Semaphore(_MOST_UNANSWERED)
        self._writing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_steps: dict[object, asyncio.Task[None]] = {}

    async def run(self) -> None:
        # Left to the first write, this would keep grpcio from ending a stream that stalls there.
        await self._call.context.send_initial_metadata(())
        self._reader = asyncio.create_task(self._read_all())
        try:
            await asyncio.wait([self._reader])
        finally:
            self._cancel_all()
        if not self._reader.cancelled():
            self._reader.result()

    async def _read_all(self) -> None:
        context = self._call.context
        while await self._room.acquire() and isinstance(data := await context.read(), bytes):
            self._start(Rpc(self._service, self._call.method, context), data)
            del data
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _start(self, rpc: Rpc, data: bytes) -> None:
        try:
            message = parse_request(rpc, data)
        except Exception as cause:
            sequence_id, work = None, self._refuse(rpc, cause, "")
        else:
            sequence_id = message.parameters.get("sequence_id")
            work = self._serve(rpc, message, self._last_steps.get(sequence_id))
        task = asyncio.create_task(work)
        task.add_done_callback(partial(self._finish, rpc, sequence_id))
        self._tasks.add(task)
        if sequence_id:
            self._last_steps[sequence_id] = task

    async def _serve(
        self, rpc: Rpc, message: InferMessage, earlier_step: asyncio.Task[None] | None
    ) -> None:
        request_id = message.fields.id
        try:
            if earlier_step:
                rpc.hold.reserve(message.size)
                await asyncio.wait([earlier_step])
                rpc.hold.release(message.size)
            response = await _answer(self._service, rpc, message)
        except Exception as cause:
            del message
            if earlier_step:
                # The next step waits only for this one, so must not be let past the earlier.
                rpc.hold.close()
                await asyncio.wait([earlier_step])
            await self._refuse(rpc, cause, request_id)
        else:
            del message
            response = join_field(_FINAL, INFER_RESPONSE, [response])
            await self._write(response)

    async def _refuse(self, rpc: Rpc, cause: Exception, request_id: str) -> None:
        text = rpc.refusal(cause)
        if self._ends_on_error:
            async with self._writing:
                rpc.end_call(text)
                self._cancel_all()
        else:
            response = _StreamResponse(error_message=text, infer_response={"id": request_id})
            await self._write(response.SerializeToString())

    async def _write(self, response: bytes) -> None:
        """Send a response, or end the stream if its caller has stopped reading."""
        call, settings = self._call, self._service.settings
        limit = settings.read_timeout * max(len(response) / settings.max_body_size, 1)
        async with self._writing:
            try:
                async with asyncio.timeout(limit):
                    await call.context.write(response)
            except TimeoutError:
                # grpcio cannot take a message back, and sends the status after it.
                call.hold.count(len(response))
                call.end_call(call.refusal(SlowSender(f"an answer was not read in {limit:g} s")))
                self._cancel_all()

    def _cancel_all(self) -> None:
        for task in (self._reader, *self._tasks):
            task.cancel()

    def _finish(self, rpc: Rpc, sequence_id: object, task: asyncio.Task[None]) -> None:
        rpc.close()
        self._room.release()
        self._tasks.remove(task)
        if self._last_steps.get(sequence_id) is task:
            del self._last_steps[sequence_id]
        if not task.cancelled() and task.exception():
            # Only a write fails, and then the caller has gone.
            self._reader.cancel()
