"""Steps that advance many generations at once."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tenserve_engine.errors import EngineError, InputError
from tenserve_engine.generation.decoder import Decoder, Piece
from tenserve_engine.generation.options import CacheUse, GenerateOptions, Token
from tenserve_engine.generation.pacing import Pacer
from tenserve_engine.generation.sampling import Sampler, scored
from tenserve_engine.ir import Array
from tenserve_engine.runtime.options import RunOptions


class Generation:
    """One sequence that a generator is working on, from `Generator.add`."""

    def __init__(self, prompt: list[int], limit: int, options: GenerateOptions, state: Any) -> None:
        self.finished = False
        """It has ended, failed or been dropped."""
        self.reused = 0
        """How many tokens of its prompt came from the cache."""
        self.echoed: list[Token] = []
        """With `echo`, each token of the prompt but the first, with its log probability."""
        self._tokens, self._prompt_length, self._limit = prompt, len(prompt), limit
        self._options, self._stop_tokens = options, frozenset(options.stop_tokens)
        self._sampler = Sampler(options, prompt)
        self._state = state
        self._computed = 0

    @property
    def _is_past_prompt(self) -> bool:
        return self._computed >= self._prompt_length

    def _next_piece(self, most: int) -> Piece[Any]:
        tokens = self._tokens[self._computed : self._computed + most]
        if self._options.echo:
            return Piece(self._state, tokens, len(tokens))
        return Piece(self._state, tokens, int(self._computed + len(tokens) == len(self._tokens)))

    def _advance(self, count: int, logits: Array) -> Token | None:
        """Take in the logits of a piece, and give the new token if it was the last piece."""
        options, start = self._options, self._computed
        self._computed += count
        if options.echo:
            following = self._tokens[start + 1 : self._computed + 1]
            for token, row in zip(following, logits, strict=False):
                self.echoed.append(scored(token, row, options.logprobs or 0))
        if self._computed < len(self._tokens):
            return None
        if len(self._tokens) == self._limit:
            self.finished = True
            return None
        chosen = self._sampler.choose(logits[-1])
        self._tokens.append(chosen)
        new = Token(chosen)
        if options.logprobs is not None:
            new = scored(chosen, logits[-1], options.logprobs)
        if chosen in self._stop_tokens or len(self._tokens) == self._limit:
            self.finished = True
            return new._replace(finish="stop" if chosen in self._stop_tokens else "length")
        return new


class Generator:
    """Generates for many sequences at once, from `Model.generator`.

    Its methods may be called from any thread. Steps run one at a time, and no other method waits
    for a step.
    """

    def __init__(self, decoder: Decoder[Any], reason: str) -> None:
        self.context = decoder.context
        """The most tokens of one sequence, its prompt included."""
        self.vocabulary = decoder.vocabulary
        self.batches = decoder.batches
        """Whether sequences share each pass and reuse prefixes. If not, they take turns."""
        self.reason = reason
        """One sentence that says why or why not."""
        self._open_decoder: Decoder[Any] | None = decoder
        self._closed = False
        self._pacer = Pacer()
        self._step_lock = threading.Lock()
        self._state_lock = threading.Lock()
        self._in_step: dict[Generation, Piece[Any]] = {}
        self._live: set[Generation] = set()

    @property
    def _decoder(self) -> Decoder[Any]:
        if self._open_decoder is None:
            raise EngineError("the generator is closed")
        return self._open_decoder

    @property
    def cache(self) -> CacheUse:
        """The bytes of the key/value cache: `used`, `reusable` and `capacity`."""
        with self._state_lock:
            self._release_finished()
            return self._open_decoder.cache if self._open_decoder else CacheUse(0, 0, 0)

    def add(
        self, prompt: Sequence[int] | Array, options: GenerateOptions | None = None
    ) -> Generation | None:
        """Begin a generation, or return None if the cache has no room until others end.

        Room for all of its tokens is reserved now, so it never fails for lack of it. Raises
        `InputError` if the prompt or the options are at fault.
        """
        options = options or GenerateOptions()
        options.check(self.vocabulary)
        limit = self._limit(len(prompt), options.max_tokens)
        tokens = self._admit(prompt)
        with self._state_lock:
            self._release_finished()
            # The last new token is never fed back, so it needs no room.
            state = self._decoder.reserve(max(limit - 1, len(tokens)))
            if state is None:
                return None
            generation = Generation(tokens, limit, options, state)
            self._live.add(generation)
        return generation

    def step(
        self, generations: Iterable[Generation], *, options: RunOptions | None = None
    ) -> dict[Generation, Token | EngineError]:
        """Run one pass, and return the new token of each generation that got one.

        Each that is past its prompt gets a token. The others' prompts advance a piece at a time,
        in the order given. An error in place of a token ends that generation alone. If the step
        itself raises, as when `options` cancels it, nothing has changed and it may be repeated.
        """
        with self._step_lock:
            try:
                with self._state_lock:
                    self._in_step = pieces = self._plan(generations)
                logits = self._forward(pieces, options) if pieces else ()
                return self._commit(pieces, logits)
            finally:
                with self._state_lock:
                    self._in_step = {}
                    self._release_finished()

    def drop(self, generation: Generation) -> None:
        """End a generation and free its room, at once or at the end of a step that it is in."""
        generation.finished = True
        # The garbage collector may call this on a thread that holds the lock. The room is then
        # released by the next call that takes the lock.
        if self._state_lock.acquire(blocking=False):
            try:
                self._release_finished()
            finally:
                self._state_lock.release()

    def close(self) -> None:
        """End all generations, and let go of the cache and the weights once no step is running."""
        with self._state_lock:
            self._closed = True
            self._release_finished()

    def _release_finished(self) -> None:
        for generation in self._live if self._closed else ():
            generation.finished = True
        for generation in [g for g in self._live if g.finished and g not in self._in_step]:
            self._live.remove(generation)
            self._decoder.release(generation._state)
        if self._closed and not self._in_step:
            self._open_decoder = None

    def _limit(self, prompt: int, max_tokens: int | None) -> int:
        if not prompt:
            raise InputError("the prompt is empty; give at least one token")
        if prompt + (1 if max_tokens is None else max_tokens) > self.context:
            asked = f" and {max_tokens:,} more are asked for" if max_tokens else ""
            raise InputError(
                f"the prompt has {prompt:,} tokens{asked}, but the context holds {self.context:,} "
                "with the answer; shorten the prompt or ask for fewer"
            )
        return self.context if max_tokens is None else prompt + max_tokens

    def _admit(self, prompt: Sequence[int] | Array) -> list[int]:
        ids = np.asarray(prompt)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError("the prompt must be a flat list of token ids")
        outside = ids[(ids < 0) | (ids >= self.vocabulary)]
        if outside.size:
            raise InputError(
                f"the prompt holds the token id {outside[0]}, "
                f"but the model's ids are from 0 to {self.vocabulary - 1}"
            )
        return list(ids.tolist())

    def _plan(self, generations: Iterable[Generation]) -> dict[Generation, Piece[Any]]:
        listed = [g for g in dict.fromkeys(generations) if not g.finished]
        if not self._live.issuperset(listed):
            raise ValueError("a generation belongs to another generator")
        pieces = {g: g._next_piece(1) for g in listed if g._is_past_prompt}
        room = self._pacer.prompt_tokens(len(pieces))
        for generation in listed:
            if generation in pieces or room <= 0:
                continue
            if not generation._computed and not generation._options.echo:
                # The last token is computed in any case, for its logits.
                known = self._decoder.reuse(generation._state, generation._tokens[:-1])
                generation.reused = generation._computed = known
            pieces[generation] = generation._next_piece(room if self.batches else self.context)
            room -= len(pieces[generation].tokens)
        for piece in pieces.values():
            self._decoder.prepare(piece)
        return pieces

    def _forward(
        self, pieces: dict[Generation, Piece[Any]], options: RunOptions | None
    ) -> Sequence[Array | EngineError]:
        started = time.perf_counter()
        logits = self._decoder.forward(list(pieces.values()), options)
        prompts = [len(piece.tokens) for g, piece in pieces.items() if not g._is_past_prompt]
        self._pacer.record(len(pieces) - len(prompts), sum(prompts), time.perf_counter() - started)
        return logits

    def _commit(
        self, pieces: dict[Generation, Piece[Any]], results: Sequence[Array | EngineError]
    ) -> dict[Generation, Token | EngineError]:
        new: dict[Generation, Token | EngineError] = {}
        for (generation, piece), logits in zip(pieces.items(), results, strict=True):
            if generation.finished:
                continue
            try:
                if isinstance(logits, EngineError):
                    raise logits
                if token := generation._advance(len(piece.tokens), logits):
                    new[generation] = token
            except EngineError as error:
                new[generation], generation.finished = error, True
            else:
                with self._state_lock:
                    self._decoder.commit(piece)
        return new


def generate(
    generator: Generator, prompt: Sequence[int] | Array, options: GenerateOptions
) -> Iterator[int]:
    """The new ids of one generation, which takes its room when the first is asked for."""
    generation = generator.add(prompt, options)
    if generation is None:
        raise EngineError("the cache is taken by other generations; give them a max_tokens")
    try:
        while not generation.finished:
            for token in generator.step([generation]).values():
                if isinstance(token, EngineError):
                    raise token
                yield token.id
    finally:
        generator.drop(generation)
