"""Every error that the service reports. The client raises the same ones."""


class ServiceError(Exception):
    """The root of the service's errors; by itself, a fault of the server."""

    reason = "internal"
    """The label under which the metrics count it."""


class InvalidRequest(ServiceError):
    """The request is at fault, and sending it again will not help."""

    reason = "invalid"


class TooLarge(InvalidRequest):
    reason = "too_large"


class UnsupportedEncoding(InvalidRequest):
    pass


class WrongMethod(InvalidRequest):
    def __init__(self, message: str, allowed: str = "") -> None:
        super().__init__(message)
        self.allowed = allowed


class AccessDenied(ServiceError):
    """The caller may not do this."""

    reason = "forbidden"


class BadKey(AccessDenied):
    reason = "unauthorized"


class NotFound(ServiceError):
    """There is no such route, model, version or node."""

    reason = "not_found"


class UnsupportedExtension(NotFound):
    """One of Triton's extensions that this server lacks."""


class Unavailable(ServiceError):
    """The server cannot take the request now; it may later."""

    reason = "unavailable"


class Overloaded(Unavailable):
    reason = "overloaded"


class DeadlineExceeded(ServiceError):
    """The request's own timeout, or a time limit of the server, ran out."""

    reason = "timeout"


class SlowSender(DeadlineExceeded):
    reason = "slow_sender"


class CallerGone(ServiceError):
    reason = "disconnected"


class SetupError(ServiceError):
    """A setting, a model's configuration or the layout of the models is wrong."""


REASONS = (
    *("invalid", "too_large", "unauthorized", "forbidden", "not_found", "unavailable"),
    *("overloaded", "timeout", "slow_sender", "disconnected", "internal"),
)
"""Every error's `reason`."""


def unsupported_extension(name: str) -> UnsupportedExtension:
    return UnsupportedExtension(f"the {name} extension is not supported")


def as_service_error(error: Exception) -> ServiceError:
    """What a caller is told of any exception. The details of a fault are only for the log."""
    if isinstance(error, ServiceError):
        return error
    if isinstance(error, MemoryError):
        return Unavailable("the server is out of memory")
    return ServiceError("internal error; the server's log has it under this request's id")
