"""The one table between errors and HTTP statuses."""

from tenserve import errors

STATUS_BY_ERROR: dict[type[errors.ServiceError], int] = {
    errors.InvalidRequest: 400,
    errors.BadKey: 401,
    errors.AccessDenied: 403,
    errors.NotFound: 404,
    errors.WrongMethod: 405,
    errors.SlowSender: 408,
    errors.TooLarge: 413,
    errors.UnsupportedEncoding: 415,
    errors.CallerGone: 499,
    errors.ServiceError: 500,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
}
ERROR_BY_STATUS = {status: error for error, status in STATUS_BY_ERROR.items()}


def status_of(error: errors.ServiceError) -> int:
    return next(STATUS_BY_ERROR[kind] for kind in type(error).__mro__ if kind in STATUS_BY_ERROR)
