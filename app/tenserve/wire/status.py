"""The one table between errors and the statuses of HTTP and gRPC."""

from typing import NamedTuple

from tenserve import errors


class Status(NamedTuple):
    http: int
    grpc: str


_STATUS_BY_ERROR: dict[type[errors.ServiceError], Status] = {
    errors.InvalidRequest: Status(400, "INVALID_ARGUMENT"),
    errors.BadKey: Status(401, "UNAUTHENTICATED"),
    errors.AccessDenied: Status(403, "PERMISSION_DENIED"),
    errors.NotFound: Status(404, "NOT_FOUND"),
    errors.UnsupportedExtension: Status(404, "UNIMPLEMENTED"),
    errors.WrongMethod: Status(405, "UNIMPLEMENTED"),
    errors.SlowSender: Status(408, "DEADLINE_EXCEEDED"),
    errors.TooLarge: Status(413, "RESOURCE_EXHAUSTED"),
    errors.UnsupportedEncoding: Status(415, "UNIMPLEMENTED"),
    errors.CallerGone: Status(499, "CANCELLED"),
    errors.ServiceError: Status(500, "INTERNAL"),
    errors.Unavailable: Status(503, "UNAVAILABLE"),
    errors.DeadlineExceeded: Status(504, "DEADLINE_EXCEEDED"),
}
ERROR_BY_STATUS = {status.http: error for error, status in reversed(_STATUS_BY_ERROR.items())}
"""The first error in the table for each HTTP status."""


def status_of(error: errors.ServiceError) -> Status:
    return next(_STATUS_BY_ERROR[kind] for kind in type(error).__mro__ if kind in _STATUS_BY_ERROR)
