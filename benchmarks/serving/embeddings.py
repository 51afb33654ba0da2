"""Texts a second on /v1/embeddings, beside ONNX Runtime and fastembed in process.

python -m benchmarks.serving.embeddings [--fastembed ENVIRONMENT] [--rounds 3] [--int8]
python -m benchmarks.serving.embeddings --bulk 2048

The passages are paragraphs of Python's own reference, which every installation has.
"""

import argparse
import asyncio
import base64
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.serving.processes import HOST, Running, tenserve
from tenserve_engine import available_threads

MODEL = "Xenova/all-MiniLM-L6-v2"
CALLERS = 16
BATCH_SIZES = (1, 4, 8, 32)
LIMIT = 512

Feed = dict[str, np.ndarray]
Embed = Callable[[list[str]], Awaitable[list[np.ndarray]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fastembed", type=Path, help="an environment with fastembed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", type=int, default=256, help="passages in a round")
    parser.add_argument("--int8", action="store_true", help="use the dynamically quantized file")
    parser.add_argument("--bulk", type=int, help="send this many long texts beside short requests")
    options = parser.parse_args()
    folder = Path(snapshot_download(MODEL))
    path = folder / "onnx" / ("model_quantized.onnx" if options.int8 else "model.onnx")
    with tenserve(f"model={path}") as server:
        if options.bulk:
            asyncio.run(bulk(server, options.bulk))
        else:
            compare(server, path, options)


def passages(count: int) -> list[str]:
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    prose = [text for text in dict.fromkeys(paragraphs) if re.fullmatch(r"[A-Z].{200,900}\.", text)]
    return np.random.default_rng(0).choice(prose, count, replace=count > len(prose)).tolist()


def compare(server: Running, path: Path, options: argparse.Namespace) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    texts = passages(options.texts)
    tokenizer = Tokenizer.from_file(str(path.parents[1] / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LIMIT)
    ids = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = available_threads()
    session = onnxruntime.InferenceSession(path, settings)

    def in_process(size: int) -> Callable[[], object]:
        ordered = sorted(ids, key=len) if size > 1 else ids
        feeds = [padded(ordered[start : start + size]) for start in range(0, len(ids), size)]
        return lambda: [session.run(None, feed)[0].shape for feed in feeds]

    vectors = asyncio.run(call_singly(server, texts))
    for text_ids, vector in zip(ids[:8], vectors, strict=False):
        mean = session.run(None, padded([text_ids]))[0][0].mean(0)
        assert mean @ vector / np.linalg.norm(mean) > (0.98 if options.int8 else 0.99999)

    ours = f"tenserve over HTTP, {CALLERS} callers"
    contenders = {ours: lambda: asyncio.run(call_singly(server, texts))} | {
        f"ONNX Runtime, {f'sorted batches of {size}' if size > 1 else 'alone'}": in_process(size)
        for size in BATCH_SIZES
    }
    with ExitStack() as stack:
        if options.fastembed:
            ask = stack.enter_context(fastembed(options.fastembed, path, texts))
            contenders["fastembed, alone"] = lambda: ask("alone")
            contenders["fastembed, sorted batches of 8"] = lambda: ask("sorted")
        rates = {label: [] for label in contenders}
        for _ in range(options.rounds):
            for label, run in contenders.items():
                time.sleep(0.3)  # The last contender's idle threads spin for a while.
                start = time.perf_counter()
                run()
                rates[label].append(len(texts) / (time.perf_counter() - start))

    medians = {label: statistics.median(found) for label, found in rates.items()}
    tokens = statistics.mean(map(len, ids))
    print(f"\n{path.name}: {len(texts)} passages of {tokens:.0f} tokens on average")
    print(f"Medians of {options.rounds} rounds. ONNX Runtime's leave out tokenizing and pooling.\n")
    print("| | Texts a second | tenserve's ratio |\n|---|--:|--:|")
    for label, rate in medians.items():
        print(f"| {label} | {rate:.1f} | {medians[ours] / rate:.2f} |")


def padded(rows: list[list[int]]) -> Feed:
    width = max(map(len, rows))
    ids = np.array([row + [0] * (width - len(row)) for row in rows])
    mask = np.array([[1] * len(row) + [0] * (width - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@contextmanager
def fastembed(environment: Path, path: Path, texts: list[str]) -> Iterator[Callable[[str], str]]:
    """A function that has the peer embed all texts in one of its ways, and waits for it."""
    command = [environment / "bin/python", Path(__file__).with_name("fastembed_peer.py"), path]
    env = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, str(available_threads())], env=env, **pipes) as process:

        def ask(line: str) -> str:
            print(line, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise SystemExit("fastembed has exited")
            return answer

        ask(json.dumps(texts))
        yield ask


@asynccontextmanager
async def connection(server: Running) -> AsyncIterator[Embed]:
    """A function that embeds texts. It is bare HTTP, since callers share the server's cores."""
    reader, writer = await asyncio.open_connection(HOST, server.port)

    async def embed(texts: list[str]) -> list[np.ndarray]:
        body = json.dumps({"model": "model", "input": texts, "encoding_format": "base64"}).encode()
        writer.write(
            b"POST /v1/embeddings HTTP/1.1\r\nhost: %b\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\n\r\n%b" % (HOST.encode(), len(body), body)
        )
        head = await reader.readuntil(b"\r\n\r\n")
        reply = await read_body(reader, head)
        if not head.startswith(b"HTTP/1.1 200"):
            raise SystemExit(reply.decode())
        items = json.loads(reply)["data"]
        return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items]

    try:
        yield embed
    finally:
        writer.close()


async def read_body(reader: asyncio.StreamReader, head: bytes) -> bytes:
    """A large reply comes in chunks, of which the last is empty."""
    if length := re.search(rb"content-length: (\d+)", head):
        return await reader.readexactly(int(length[1]))
    chunks = []
    while not chunks or chunks[-1]:
        size = int(await reader.readline(), 16)
        chunks.append((await reader.readexactly(size + 2))[:-2])
    return b"".join(chunks)


async def call_singly(server: Running, texts: list[str]) -> list[np.ndarray]:
    pending, vectors = enumerate(texts), [None] * len(texts)

    async def caller() -> None:
        async with connection(server) as embed:
            for index, text in pending:
                (vectors[index],) = await embed([text])

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return vectors


async def bulk(server: Running, count: int) -> None:
    """One request of texts that pass the limit, and a short one every tenth of a second."""
    parts = passages(count + 12)
    texts = [" ".join(parts[start : start + 12]) for start in range(count)]

    async def latencies(embed: Embed, goes_on: Callable[[int], bool]) -> list[float]:
        found = []
        while goes_on(len(found)):
            start = time.perf_counter()
            await embed(["How do I reset my password?"])
            found.append((time.perf_counter() - start) * 1000)
            memory.append(server.private_mib())
            await asyncio.sleep(0.1)
        return found

    memory: list[float] = []
    async with connection(server) as embed_long, connection(server) as embed_short:
        await embed_long(texts[:4])
        idle = await latencies(embed_short, lambda done: done < 10)
        before, start = memory[-1], time.perf_counter()
        request = asyncio.create_task(embed_long(texts))
        busy = await latencies(embed_short, lambda _: not request.done())
        assert len(request.result()) == count
    print(f"\n{count} texts of {LIMIT} tokens took {time.perf_counter() - start:.0f} s.")
    print(f"The server's private memory went from {before:.0f} MiB to at most {max(memory):.0f}.")
    median, most = statistics.median(busy), max(busy)
    print(f"A short request takes {statistics.median(idle):.0f} ms when the server is idle.")
    print(
        f"Meanwhile {len(busy)} of them took a median of {median:.0f} ms, and at most {most:.0f}."
    )


if __name__ == "__main__":
    main()
