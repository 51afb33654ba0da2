"""Whole entities from a token classifier."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from tenserve.errors import InvalidRequest
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.folder import Folder
from tenserve.tasks.labels import Head, Scored, softmax
from tenserve.tasks.steps import Outputs, Step
from tenserve.tasks.text import TextEncoder, Tokens
from tenserve_engine import Model

# The prefixes of the BIO, BIOES and BILOU schemes.
_TAG = re.compile(r"(?:([BIESLU])-)?(.*)", re.DOTALL)
_OPENING, _CLOSING = ("B", "S", "U"), ("E", "L", "S", "U")
_OUTSIDE = "O"


class Entity(Scored):
    text: str
    start: int
    end: int


@dataclass(slots=True)
class _Word:
    token: int
    """The place of its first token among those that the model sees."""
    start: int
    end: int


class EntityTagger:
    """Finds entities. A word takes its first token's tag, and an entity its words' mean score."""

    name: ClassVar[str] = "entities"

    def __init__(self, model: Model, folder: Folder, config: TaskConfig) -> None:
        self._encoder = TextEncoder(model, folder, config)
        self._head = Head(model, folder, config, rank=3)

    def describe(self) -> dict[str, Any]:
        kinds = dict.fromkeys(_split_tag(label)[1] for label in self._head.labels)
        labels = [kind for kind in kinds if kind != _OUTSIDE]
        return {"name": self.name, "max_length": self._encoder.max_length, "labels": labels}

    def classify(
        self,
        inputs: Iterable[str | tuple[str, str]],
        *,
        top_k: int | None = None,
        truncate: bool | None = None,
    ) -> Iterator[Step[list[Entity]]]:
        """The entities of each text, or its `top_k` best, in the order of the text."""
        first = len(self._encoder.frame[0])
        for index, text in enumerate(inputs):
            if not isinstance(text, str):
                raise InvalidRequest(f"input {index} is a pair, but entities are found in one text")
            tokens = self._encoder.tokenize(text)
            encoded = self._encoder.encode([tokens], index, truncate)
            words = _words(text, tokens, encoded.kept, first)
            yield encoded.step(partial(self._entities, text, words, top_k))

    def _entities(
        self, text: str, words: list[_Word], top_k: int | None, outputs: Outputs
    ) -> list[Entity]:
        scores = softmax(self._head.logits(outputs))[[word.token for word in words]]
        tags = map(self._head.label, scores.argmax(-1).tolist())
        confidences = scores.max(-1).tolist()
        entities: list[Entity] = []
        for label, first, last in _spans(tags):
            start, end = words[first].start, words[last].end
            score = sum(confidences[first : last + 1]) / (last + 1 - first)
            entities.append(
                {
                    "label": label,
                    "score": score,
                    "text": text[start:end],
                    "start": start,
                    "end": end,
                }
            )
        best = sorted(entities, key=lambda entity: -entity["score"])[:top_k]
        return sorted(best, key=lambda entity: entity["start"])


def _words(text: str, tokens: Tokens, kept: range, first: int) -> list[_Word]:
    """The words of the `kept` tokens. Punctuation is a word of its own, with any tokenizer."""
    assert tokens.encoding is not None
    word_ids, offsets = tokens.encoding.word_ids, tokens.encoding.offsets
    words: list[_Word] = []
    open_word = None
    for place, index in enumerate(kept, first):
        start, end = (offset + tokens.start for offset in offsets[index])
        if not (piece := text[start:end].lstrip()):
            continue
        is_punctuation = all(unicodedata.category(character)[0] == "P" for character in piece)
        if open_word is not None and word_ids[index] == open_word and not is_punctuation:
            words[-1].end = end
        else:
            words.append(_Word(place, end - len(piece), end))
        open_word = None if is_punctuation else word_ids[index]
    return words


def _spans(tags: Iterable[str]) -> list[tuple[str, int, int]]:
    """Each entity's label, and the indices of its first and last words."""
    spans: list[tuple[str, int, int]] = []
    open_label = None
    for index, (prefix, label) in enumerate(map(_split_tag, tags)):
        if label == open_label and prefix not in _OPENING:
            spans[-1] = (label, spans[-1][1], index)
        else:
            spans.append((label, index, index))
        open_label = None if prefix in _CLOSING else label
    return [span for span in spans if span[0] != _OUTSIDE]


def _split_tag(tag: str) -> tuple[str | None, str]:
    match = _TAG.fullmatch(tag)
    assert match is not None
    return match[1], match[2]
