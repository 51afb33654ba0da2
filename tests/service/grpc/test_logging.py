"""What grpcio may write in the server's log."""

from grpc._cython import cygrpc

import tenserve.grpc.server  # noqa: F401 (it installs the filter)


def test_only_a_reply_to_a_call_that_has_ended_is_not_logged(caplog):
    for error in cygrpc.ExecuteBatchError("too late"), cygrpc.InternalError("a fault"):
        cygrpc._LOGGER.error("%s", error, exc_info=error)
    assert caplog.messages == ["a fault"]
