"""Texts to vectors."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct

from tenserve.errors import InvalidRequest, SetupError
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.folder import Folder
from tenserve.tasks.pooling import Layer, Modules, normalize, pool
from tenserve.tasks.signature import find_output, first_output, width_of
from tenserve.tasks.steps import Outputs, Step
from tenserve.tasks.text import TextEncoder, Tokens
from tenserve_engine import Model

TOKEN_OUTPUTS = ("token_embeddings", "last_hidden_state")
SENTENCE_OUTPUTS = ("sentence_embedding", "text_embeds")


class _EmbeddingConfig(Struct):
    """`config_sentence_transformers.json`."""

    truncate_dim: Annotated[int, Meta(ge=1)] | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


class Embedder:
    name: ClassVar[str] = "embedding"

    def __init__(self, model: Model, folder: Folder, config: TaskConfig) -> None:
        self._encoder = TextEncoder(model, folder, config)
        modules = Modules.of(folder)
        self._include_prompt = modules.include_prompt
        self._modes: list[str] = []
        """The pooling modes; empty if the model pools by itself."""
        self._layers: list[Layer] = []
        self.pooling_assumed = False

        tokens = find_output(model, 3, *TOKEN_OUTPUTS) or first_output(model, 3)
        sentence = find_output(model, 2, *SENTENCE_OUTPUTS)
        if tokens and (config.pooling or not modules.include_prompt or not sentence):
            self._output = tokens.name
            self._modes = [config.pooling] if config.pooling else modules.modes or ["mean"]
            self.pooling_assumed = not (config.pooling or modules.modes)
            width = width_of(tokens)
            self._layers, self._width = modules.layers(folder, width and width * len(self._modes))
        elif config.pooling:
            raise SetupError("pooling is set, but the model has no output for each token")
        elif sentence := sentence or first_output(model, 2):
            self._output, self._width = sentence.name, width_of(sentence)
        else:
            raise SetupError("the model has no output that could be an embedding")
        choices = (config.normalize, modules.normalizes, bool(self._modes))
        self._normalizes = next(choice for choice in choices if choice is not None)

        stated = folder.parse("config_sentence_transformers.json", _EmbeddingConfig)
        if (kept := stated.truncate_dim) and kept != self._width:
            # sentence-transformers cuts a vector last, and does not normalize it again.
            self._layers += [normalize] if self._normalizes else []
            self._layers.append(lambda vector: vector[:kept])
            self._width, self._normalizes = min(kept, self._width or kept), bool(config.normalize)
        self._prompts = {name: text or "" for name, text in (stated.prompts or {}).items()}
        self._prompts |= config.prompts
        self._default_prompt = config.default_prompt_name or stated.default_prompt_name
        if self._default_prompt and self._default_prompt not in self._prompts:
            raise SetupError(
                f"the default prompt {self._default_prompt!r} is not among the prompts"
            )

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "max_length": self._encoder.max_length,
            "dimensions": self._width,
            "pooling": "+".join(self._modes) or "model",
            "pooling_assumed": self.pooling_assumed,
            "normalize": self._normalizes,
            "prompts": self._prompts,
            "default_prompt_name": self._default_prompt,
        }

    def embed(
        self,
        texts: Iterable[str | list[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | None = None,
    ) -> Iterator[Step[np.ndarray]]:
        """A float32 vector for each text, which may also be the model's own token ids."""
        _check_dimensions(dimensions, self._width)
        prompt, encoder = self._prompt(prompt_name), self._encoder
        skipped = 0
        if prompt and not self._include_prompt:
            skipped = len(encoder.frame[0]) + len(encoder.tokenize(prompt).ids)
        for index, text in enumerate(texts):
            if isinstance(text, str):
                tokens, first = encoder.tokenize(prompt + text), skipped
            else:
                tokens, first = self._given_tokens(text), 0
            encoded = encoder.encode([tokens], index, truncate)
            pooled = range(min(first, encoded.length - 1), encoded.length)
            yield encoded.step(partial(self._vector, pooled, dimensions))

    def _prompt(self, name: str | None) -> str:
        if not (name := name or self._default_prompt):
            return ""
        if name not in self._prompts:
            known = ", ".join(map(repr, self._prompts)) or "none"
            raise InvalidRequest(f"there is no prompt {name!r:.100}; the model has {known}")
        return self._prompts[name]

    def _given_tokens(self, ids: list[int]) -> Tokens:
        """A caller's token ids, if their special tokens show that they are this model's."""
        before, after = self._encoder.frame
        inner = ids[len(before) : len(ids) - len(after)]
        vocabulary = self._encoder.tokenizer.get_vocab_size()
        if (before or after) and ids == before + inner + after and max(ids) < vocabulary:
            return Tokens(inner)
        raise InvalidRequest(
            "these token ids are not from this model's tokenizer, so send text. With LangChain, "
            "pass check_embedding_ctx_length=False to OpenAIEmbeddings"
        )

    def _vector(self, pooled: range, dimensions: int | None, outputs: Outputs) -> np.ndarray:
        vector = np.asarray(outputs[self._output][0], np.float32)
        if self._modes:
            vector = pool(vector[: pooled.stop], self._modes, pooled.start)
        for layer in self._layers:
            vector = layer(vector)
        if dimensions:
            _check_dimensions(dimensions, len(vector))
            return normalize(vector[:dimensions])
        # A view would keep the outputs of the whole run alive.
        return normalize(vector) if self._normalizes else vector.copy()


def _check_dimensions(dimensions: int | None, width: int | None) -> None:
    if dimensions and width and dimensions > width:
        raise InvalidRequest(f"dimensions is {dimensions}, but the model's vectors have {width}")
