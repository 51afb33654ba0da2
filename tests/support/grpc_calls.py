"""Ways to call a server that was started with `--grpc-port 0`."""

import re

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def grpc_address(server):
    return re.search(r"gRPC at ([\d.:]+)", server.log)[1]


def tensors(**arrays):
    """Inputs for tritonclient's gRPC clients. A list is taken as float32."""
    arrays = {name: np.float32(x) if isinstance(x, list) else x for name, x in arrays.items()}
    return [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]
