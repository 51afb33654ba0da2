"""The peers, each in a process and an environment of its own.

As a script it imports only the peer that it is asked for: python peers.py NAME MODEL THREADS.
It then answers each line of JSON on its input with one on its output.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

Greedy = Callable[[list[int], int], Iterator[int]]
"""Gives so many greedy tokens after a prompt, with no stop token and no reuse of a prefix."""


class Timed(NamedTuple):
    """One greedy generation."""

    tokens: list[int]
    prompt_seconds: float
    """Until the first token."""
    step_seconds: float
    """The mean for each later token."""


def timed(greedy: Greedy, prompt: list[int], count: int) -> Timed:
    started, tokens, times = time.perf_counter(), [], []
    for token in greedy(prompt, count):
        tokens.append(token)
        times.append(time.perf_counter())
    return Timed(tokens, times[0] - started, (times[-1] - times[0]) / max(count - 1, 1))


class Peer:
    """A peer's process. It holds its model, and is idle between calls."""

    def __init__(self, name: str, python: str, model: Path | str, threads: int) -> None:
        command = [python, __file__, name, str(model), str(threads)]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

    def __call__(self, prompt: list[int], count: int) -> Timed:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([prompt, count]), file=self._process.stdin, flush=True)
        return Timed(*json.loads(self._process.stdout.readline()))

    def close(self) -> None:
        self._process.communicate()


def _genai(folder: str, threads: int) -> Greedy:
    import numpy as np
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    decoder = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": decoder}}))
    model = genai.Model(config)

    def greedy(prompt: list[int], count: int) -> Iterator[int]:
        settings, length = genai.GeneratorParams(model), len(prompt) + count
        settings.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(np.array(prompt, np.int32))
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return greedy


def _llama_cpp(path: str, threads: int) -> Greedy:
    import llama_cpp
    import numpy as np

    model = llama_cpp.Llama(
        path, n_ctx=4608, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def greedy(prompt: list[int], count: int) -> Iterator[int]:
        model.reset()
        for _ in range(count):
            model.eval(prompt)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            prompt = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield prompt[0]

    return greedy


def _transformers(name: str, threads: int) -> Greedy:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.no_grad()
    def greedy(prompt: list[int], count: int) -> Iterator[int]:
        past = None
        for _ in range(count):
            outputs = model(torch.tensor([prompt]), past_key_values=past, logits_to_keep=1)
            prompt, past = [int(outputs.logits[0, -1].argmax())], outputs.past_key_values
            yield prompt[0]

    return greedy


if __name__ == "__main__":
    peers = {"onnxruntime-genai": _genai, "llama.cpp": _llama_cpp, "transformers": _transformers}
    generate = peers[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
    for line in sys.stdin:
        print(json.dumps(timed(generate, *json.loads(line))), flush=True)
