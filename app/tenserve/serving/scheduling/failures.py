"""What follows a failed run: the batches to retry, and the error for its caller."""

import logging
from dataclasses import replace

from tenserve.errors import DeadlineExceeded, InvalidRequest, ServiceError, Unavailable
from tenserve.serving.scheduling.batches import Batch
from tenserve.settings import ModelLimits
from tenserve_engine import EngineError, InputError, MemoryLimitExceeded, OutOfMemory, RunCancelled

_log = logging.getLogger(__name__)

# After a merged run has timed out, its calls share this much of the limit again, each by itself.
_SECOND_CHANCE = 0.25
_MEMORY_GROWTH = 4


def retries(batch: Batch, error: Exception, memory: int, limits: ModelLimits) -> list[Batch]:
    """The batches to retry after one failed with `memory` bytes; none if its call is at fault.

    Each is a smaller batch or has more memory, so in the end only the culprits fail.
    """
    too_large = isinstance(error, MemoryLimitExceeded)
    if too_large and memory < limits.max_run_memory:
        return [replace(batch, memory=memory * _MEMORY_GROWTH)]
    if len(batch.pieces) == 1:
        can_be_cut = batch.head.shape.divisible and batch.rows > 1
        return list(batch.halves()) if too_large and can_be_cut else []
    if isinstance(error, RunCancelled):
        awaited = [piece for piece in batch.pieces if piece.is_awaited]
        timeout = limits.run_timeout * _SECOND_CHANCE / len(awaited)
        return [replace(Batch.of([piece]), timeout=timeout) for piece in awaited]
    return list(batch.halves())


def explained(error: Exception, model: str, limits: ModelLimits) -> ServiceError:
    """The error for the caller of a run that failed. What is not the caller's fault is logged."""
    if isinstance(error, InputError):
        return InvalidRequest(f"model {model!r}: {error}")
    if isinstance(error, RunCancelled):
        return DeadlineExceeded(f"model {model!r} ran past its limit of {limits.run_timeout:g} s")
    if isinstance(error, OutOfMemory | MemoryError):
        _log.error("%s ran out of memory: %s", model, error)
        return Unavailable(f"model {model!r} could not run: the server is out of memory")
    _log.error("%s failed", model, exc_info=error)
    cause = error if isinstance(error, EngineError) else "see the server's log"
    return ServiceError(f"model {model!r} failed: {cause}")
