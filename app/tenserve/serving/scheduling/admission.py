"""Admission control: the decision to refuse a request because its model's queue is too long."""

from tenserve.errors import Overloaded
from tenserve.serving.scheduling.costs import smoothed
from tenserve.settings import ModelLimits

_BURST_REQUESTS = 128
_OVERLOADED_SECONDS = 1.0


class Admission:
    """Lets a burst make a long queue, but keeps the queue short once it has overflowed."""

    def __init__(self, model: str, limits: ModelLimits) -> None:
        self._model, self._limits = model, limits
        self._seconds_per_request: float | None = None
        self._overloaded_until = 0.0

    def record(self, seconds_per_request: float) -> None:
        """Note how fast the queue would drain if it had every thread."""
        self._seconds_per_request = smoothed(self._seconds_per_request, seconds_per_request)

    def check(self, waiting: int, now: float) -> None:
        """Raise `Overloaded` unless one more request may join so many."""
        limits = self._limits
        too_slow = waiting * (self._seconds_per_request or 0) * 1000 > limits.max_queue_ms
        if waiting >= limits.max_queue_size or (
            too_slow and (waiting >= _BURST_REQUESTS or now < self._overloaded_until)
        ):
            self._overloaded_until = now + _OVERLOADED_SECONDS
            raise Overloaded(f"model {self._model!r} is overloaded: {waiting} requests are waiting")
