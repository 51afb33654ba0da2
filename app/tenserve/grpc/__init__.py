"""The Open Inference Protocol and Triton's extensions over gRPC. It needs the `grpc` extra."""

import os

# grpcio reads this on import. Child processes make no calls, and its fork handlers log noise.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
