"""Labels for texts, and the relevance of documents to a query."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

from tenserve.errors import SetupError
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.folder import Folder
from tenserve.tasks.labels import Head, Scored, sigmoid
from tenserve.tasks.steps import Outputs, Step
from tenserve.tasks.text import TextEncoder
from tenserve_engine import Model


class TextClassifier:
    name: ClassVar[str] = "classification"

    def __init__(self, model: Model, folder: Folder, config: TaskConfig) -> None:
        self._encoder = TextEncoder(model, folder, config)
        self._head = Head(model, folder, config, rank=2)

    def describe(self) -> dict[str, Any]:
        limit = self._encoder.max_length
        return {"name": self.name, "max_length": limit, "labels": self._head.labels}

    def classify(
        self,
        inputs: Iterable[str | tuple[str, str]],
        *,
        top_k: int | None = None,
        truncate: bool | None = None,
    ) -> Iterator[Step[list[Scored]]]:
        """The labels of each text or pair, best first."""
        for index, given in enumerate(inputs):
            texts = list(map(self._encoder.tokenize, [given] if isinstance(given, str) else given))
            yield self._encoder.encode(texts, index, truncate).step(partial(self._head.best, top_k))


class Reranker(TextClassifier):
    """A cross-encoder: a classifier of pairs whose one label, or second, means relevant."""

    name: ClassVar[str] = "rerank"

    def __init__(self, model: Model, folder: Folder, config: TaskConfig) -> None:
        super().__init__(model, folder, config)
        if (self._head.count or 1) > 2:
            raise SetupError(f"a reranker has one or two labels, not {self._head.count}")

    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        max_tokens_per_doc: int | None = None,
        truncate: bool | None = None,
    ) -> Iterator[Step[float]]:
        """The log odds that each document is relevant, for `ranked`."""
        encoder = self._encoder
        asked = encoder.tokenize(query)
        for index, document in enumerate(documents):
            tokens = encoder.tokenize(document)
            if max_tokens_per_doc:
                tokens = encoder.cut(tokens, max_tokens_per_doc)
            yield encoder.encode([asked, tokens], index, truncate).step(self._log_odds)

    def _log_odds(self, outputs: Outputs) -> float:
        logits = self._head.logits(outputs)
        return float(logits[0] if len(logits) == 1 else logits[1] - logits[0])


def ranked(log_odds: Sequence[float], top_n: int | None = None) -> list[tuple[int, float]]:
    """Each document's index and score from 0 to 1, best first even where the scores round to 1."""
    order = sorted(range(len(log_odds)), key=lambda index: -log_odds[index])[:top_n]
    return [(index, float(sigmoid(log_odds[index]))) for index in order]
