"""Records on `/predict`: JSON instances, or a CSV body."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenserve.errors import InvalidRequest
from tenserve.http.exchange import Exchange, Reply
from tenserve.http.uploads import media_parameter
from tenserve.serving.request import Request
from tenserve.serving.service import Service
from tenserve.serving.windows import run_steps
from tenserve.tasks.csv_file import CsvFile
from tenserve.tasks.records import Predictions
from tenserve.tasks.steps import Step
from tenserve.wire.values import list_names
from tenserve.wire.writing import write_json

# Up to this size, about a millisecond's work, records are read on the event loop.
_QUICK_BODY = 2**12
# Windows gives its browsers the last of these for any .csv file.
_CSV_TYPES = (
    "text/csv",
    "application/csv",
    "text/tab-separated-values",
    "application/vnd.ms-excel",
)


class DecodedRecords(NamedTuple):
    steps: Iterator[Step[Predictions]]
    outputs: Sequence[str]
    """Empty for all of the model's."""
    id: str | None
    size: int
    """The bytes of the request's body."""


def is_csv(exchange: Exchange) -> bool:
    return exchange.media_type in _CSV_TYPES


async def predict_csv(service: Service, exchange: Exchange) -> Reply:
    async with service.request(*exchange.model_address, exchange) as request:
        body, records = await exchange.read_body(), request.model.abilities.records
        steps = await request.compute(
            lambda: records.from_csv(
                CsvFile(body, media_parameter(exchange, "charset"), request.check)
            )
        )
        reply = await answer_records(request, DecodedRecords(steps, (), None, len(body)))
        return exchange.compressed(reply)


async def answer_records(request: Request, decoded: DecodedRecords) -> Reply:
    model, (steps, outputs, request_id, size) = request.model, decoded
    if unknown := set(outputs) - model.output_names:
        known = list_names(model.engine.outputs)
        raise InvalidRequest(f"there is no output {min(unknown)!r:.200}; the outputs are {known}")

    def encode(predictions: Predictions) -> bytes:
        if outputs:
            predictions = [{name: row[name] for name in outputs} for row in predictions]
        return write_json(predictions)[1:-1]

    results = await run_steps(request, steps, encode, quick=size <= _QUICK_BODY)
    parts = [b'{"predictions":[']
    for index, block in enumerate(results.answers):
        parts += [b",", block] if index else [block]
    rest = {"id": request_id, "warning": results.warning}
    rest = {key: text for key, text in rest.items() if text is not None}
    parts.append(b"]," + write_json(rest)[1:] if rest else b"]}")
    return Reply(b"".join(parts) if len(results.answers) <= 1 else parts)
