"""Checks a decoder's answers on real text: python -m benchmarks.generation.quality FOLDER

It compares the perplexity with ONNX Runtime's from the same file or, with --transformers, greedy
text, over HTTP, with that of the model that was exported.
"""

import argparse
import math
import os
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import openai
from tokenizers import Tokenizer

import tenserve_engine
from benchmarks.generation.peers import Peer
from benchmarks.serving.processes import tenserve
from tenserve_engine import GenerateOptions, Generator
from tenserve_engine.formats import read_model
from tenserve_engine.generation.ports import Ports, counter_value
from tenserve_engine.ops import BUILT_IN

TEXTS = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
PASSAGE_TOKENS, PASSAGES = 512, 4
PROMPT_LENGTHS, NEW_TOKENS = (1, 12, 100, 900), 48


def our_logprobs(generator: Generator, ids: list[int]) -> list[float]:
    generation = generator.add(ids, GenerateOptions(max_tokens=0, echo=True))
    assert generation is not None
    while not generation.finished:
        generator.step([generation])
    return [token.logprob or 0.0 for token in generation.echoed]


def onnxruntime_logprobs(path: Path, passages: list[list[int]]) -> list[float]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session, ports = onnxruntime.InferenceSession(path), Ports.of(read_model(path).graph, BUILT_IN)
    empty = {
        past.name: np.zeros([size or 0 for size in shape], past.dtype)
        for past, shape in ports.past_shapes.items()
    }
    logprobs = []
    for ids in passages:
        feeds = {counter.name: counter_value(counter, 0, len(ids)) for counter in ports.counters}
        feeds |= {ports.tokens.name: np.array([ids]), **empty}
        logits = session.run(["logits"], feeds)[0][0, :-1].astype(np.float32)
        logits -= logits.max(1, keepdims=True)
        own = logits[range(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(1))
        logprobs += own.tolist()
    return logprobs


def same_text(
    folder: Path, tokenizer: Tokenizer, texts: list[list[int]], python: str, name: str
) -> bool:
    """Whether the `openai` client gets transformers' greedy text, after prompts of each length."""
    verdicts = []
    warnings.simplefilter("ignore", DeprecationWarning)  # The client calls this route old.
    with (
        closing(Peer("transformers", python, name, tenserve_engine.available_threads())) as peer,
        tenserve(folder) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        for ids, length in zip(texts, PROMPT_LENGTHS, strict=False):
            prompt = tokenizer.decode(ids[:length])
            reply = client.completions.create(
                model=folder.resolve().name,
                prompt=prompt,
                max_tokens=NEW_TOKENS,
                temperature=0,
                extra_body={"ignore_eos": True},
            )
            expected = tokenizer.decode(peer(tokenizer.encode(prompt).ids, NEW_TOKENS).tokens)
            verdicts.append(reply.choices[0].text == expected)
            verdict = "equal" if verdicts[-1] else "DIFFER from"
            print(f"After {length} tokens, {NEW_TOKENS} greedy ones {verdict} transformers'")
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an export, with model.onnx and tokenizer.json")
    parser.add_argument("--transformers", nargs=2, metavar=("PYTHON", "NAME"))
    arguments = parser.parse_args()
    path = arguments.folder / "model.onnx"
    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    texts = [tokenizer.encode(text.read_text()).ids for text in TEXTS]
    texts = [ids for ids in texts if len(ids) >= max(PROMPT_LENGTHS)]
    if arguments.transformers:
        raise SystemExit(not same_text(arguments.folder, tokenizer, texts, *arguments.transformers))
    model = tenserve_engine.load(path)
    passages, generator = [ids[:PASSAGE_TOKENS] for ids in texts[:PASSAGES]], model.generator()
    own = math.exp(-np.mean([our_logprobs(generator, ids) for ids in passages]))
    theirs = math.exp(-np.mean(onnxruntime_logprobs(path, passages)))
    print(f"Perplexity: {own:.3f}, and {theirs:.3f} with ONNX Runtime: {own / theirs - 1:+.2%}")


main()
