"""ONNX Runtime behind FastAPI and pydantic, as most people write it."""

import os
from typing import Any

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

DTYPES = {"FP32": np.float32, "INT64": np.int64}

app = FastAPI()
session = onnxruntime.InferenceSession(os.environ["MODEL"], providers=["CPUExecutionProvider"])
names = [output.name for output in session.get_outputs()]


class Tensor(BaseModel):
    name: str
    datatype: str = "FP32"
    shape: list[int]
    data: list[Any]


class Request(BaseModel):
    inputs: list[Tensor]


class Response(BaseModel):
    outputs: list[Tensor]


@app.get("/v2/health/ready")
def ready() -> bool:
    return True


@app.post("/v2/models/model/infer")
def infer(request: Request) -> Response:
    feeds = {t.name: np.array(t.data, DTYPES[t.datatype]).reshape(t.shape) for t in request.inputs}
    results = zip(names, session.run(names, feeds), strict=True)
    return Response(
        outputs=[Tensor(name=name, shape=y.shape, data=y.ravel().tolist()) for name, y in results]
    )
