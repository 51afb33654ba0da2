"""Turns a classifier's logits into labels with scores."""

from typing import Any, TypedDict

import numpy as np

from tenserve.errors import ServiceError, SetupError
from tenserve.tasks.architecture import Architecture
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.folder import Folder
from tenserve.tasks.signature import find_output, first_output, width_of
from tenserve.tasks.steps import Outputs
from tenserve_engine import Model


class Scored(TypedDict):
    label: str
    score: float


class Head:
    """A classifier's output of rank 2, or of rank 3 if it labels each token."""

    def __init__(self, model: Model, folder: Folder, config: TaskConfig, rank: int) -> None:
        spec = find_output(model, rank, "logits") or first_output(model, rank)
        if spec is None:
            raise SetupError(f"the model has no output of rank {rank} that could hold logits")
        architecture = Architecture.of(folder)
        self._output = spec.name
        self._problem_type = architecture.problem_type
        self.labels = config.labels.get(spec.name) or architecture.labels
        self.count = width_of(spec) or len(self.labels) or None
        if self.labels and len(self.labels) != self.count:
            raise SetupError(
                f"{len(self.labels)} labels are named, but output {spec.name!r} has {self.count}"
            )

    def label(self, index: int) -> str:
        return self.labels[index] if index < len(self.labels) else f"LABEL_{index}"

    def logits(self, outputs: Outputs) -> np.ndarray:
        """One input's logits in float64, where scores close to 1 stay apart."""
        logits = np.asarray(outputs[self._output][0], np.float64)
        if np.isnan(logits).any():
            raise ServiceError(f"the model's output {self._output!r} holds NaN")
        return logits

    def best(self, top_k: int | None, outputs: Outputs) -> list[Scored]:
        logits = self.logits(outputs)
        if self._problem_type == "regression":
            scores = logits
        elif self._problem_type == "multi_label_classification" or len(logits) == 1:
            scores = sigmoid(logits)
        else:
            scores = softmax(logits)
        order = np.argsort(-logits, kind="stable")[:top_k].tolist()
        return [{"label": self.label(index), "score": float(scores[index])} for index in order]


def sigmoid(logits: Any) -> Any:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: np.ndarray) -> Any:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
