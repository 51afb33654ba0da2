"""A reload under `--max-model-memory`, with the service in this process."""

import asyncio

import numpy as np
import pytest

from tenserve.errors import InvalidRequest
from tenserve.serving.calls import SequenceStep
from tenserve.serving.repository.entries import State
from tenserve.serving.repository.repository import Repository
from tenserve.settings import Settings
from tests.support.oracle import parse
from tests.support.triton_repository import write_repository

MIB = 2**20


def table(mebibytes):
    text = (
        "g (int64[n] ids, float[n] a) => (float[n] y, float[n] b) { y = Gather(t, ids) b = Neg(a) }"
    )
    return parse(text, t=np.ones(mebibytes * MIB // 4, np.float32))


def test_a_reload_that_finds_no_room_says_so_and_the_old_model_serves(tmp_path):
    files = {"busy.onnx": table(2), "busy.toml": 'state.a = "b"', "growing.onnx": table(1)}
    settings = Settings(models=[write_repository(tmp_path, files)], max_model_memory=4 * MIB)

    async def reload():
        repository = Repository(settings)
        await repository.start()
        busy = await repository.lease("busy", None)
        busy.sequences.join(SequenceStep(1, start=True, end=False))
        write_repository(tmp_path, {"growing.onnx": table(3)})
        with pytest.raises(InvalidRequest, match="finds no room within --max-model-memory"):
            await repository.load("growing")
        repository.close()
        return repository.catalog.find("growing")[2]

    entry = asyncio.run(reload())
    assert entry.state is State.STALE and entry.model.metadata.parameter_bytes == MIB
