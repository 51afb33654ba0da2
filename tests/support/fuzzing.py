"""Damaged models. For a long run: python -m tests.support.fuzzing FIRST_SEED COUNT [MODEL]..."""

import random
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import onnx
from google.protobuf.descriptor import FieldDescriptor

from tenserve_engine import EngineError, load
from tests.support.cases import CASES

NUMBERS = [0, 1, -1, 2, 3, 5, 7, 8, 13, 64, 65, 10**6, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
SECONDS_EACH = 5
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def originals():
    return [case.data for case in CASES.values()]


def damaged(models, seed):
    """One of the models, with damage that the seed decides."""
    rng = random.Random(seed)
    data = rng.choice(models)
    return _damage_fields(data, rng) if rng.random() < 0.7 else _damage_bytes(data, rng)


def _damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randint(1, 8)]
            case 2:
                data[at:at] = data[other : other + rng.randint(1, 40)]
            case _:
                data[at : at + 1] = rng.choice([b"\0", b"\xff", b"\x7f", rng.randbytes(1)])
    return bytes(data)


def _damage_fields(data, rng):
    """Edits that keep the file readable, so that they reach past the parser."""
    model = onnx.load_from_string(data)
    for _ in range(rng.randint(1, 2)):
        places = list(_places(model))
        if not places:
            break
        message, field = rng.choice(places)
        value = getattr(message, field.name)
        peers = [(m, f) for m, f in places if f is field]
        peer = getattr(rng.choice(peers)[0], field.name)
        if rng.random() < 0.1:
            message.ClearField(field.name)
        elif not field.is_repeated and field.message_type:
            value.ParseFromString(peer.SerializeToString())
        elif not field.is_repeated:
            _assign(setattr, message, field.name, _scalar(field, peer, rng))
        elif rng.random() < 0.2:
            del value[rng.randrange(len(value))]
        elif field.message_type:
            copy = rng.choice(peer).SerializeToString()
            value.add().ParseFromString(copy)
        else:
            item, at = _scalar(field, rng.choice(peer), rng), rng.randrange(len(value))
            _assign(rng.choice([type(value).__setitem__, type(value).insert]), value, at, item)
    return model.SerializeToString()


def _places(message):
    for field, value in message.ListFields():
        if field.name not in ("doc_string", "producer_name"):
            yield message, field
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _places(child)


def _scalar(field, peer, rng):
    match field.type:
        case FieldDescriptor.TYPE_STRING if field.name == "op_type":
            return rng.choice([peer, rng.choice(OPERATORS)])
        case FieldDescriptor.TYPE_STRING:
            return rng.choice([peer, peer, peer, "", "?\n"])
        case FieldDescriptor.TYPE_BYTES if field.name == "raw_data":
            number = rng.choice(NUMBERS).to_bytes(8, "little", signed=True)
            return rng.choice([peer, (number * (len(peer) // 8 + 1))[: len(peer)]])
        case FieldDescriptor.TYPE_BYTES:
            return rng.choice([peer, b"", b"\xff"])
        case FieldDescriptor.TYPE_FLOAT | FieldDescriptor.TYPE_DOUBLE:
            return rng.choice([0.0, -1.0, 1e30, float("nan"), float("inf")])
    return rng.choice([*NUMBERS, rng.randrange(30)])


def _assign(store, target, place, value):
    try:
        store(target, place, value)
    except ValueError:  # The number is too large for this field.
        store(target, place, 1)


def try_to_load(data):
    """Whether the model loads. Anything but an EngineError on one line is a fault, and raises."""
    try:
        model = load(data)
        model.prepare()
        assert model.inputs is not None and model.outputs and model.batching
    except EngineError as error:
        assert str(error).isprintable(), ascii(error)
        return False
    return True


def _give_up(*_):
    raise RuntimeError(f"no verdict after {SECONDS_EACH} s of CPU")


def main(first, count, *paths):
    resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
    signal.signal(signal.SIGPROF, _give_up)
    models = [Path(path).read_bytes() for path in paths] or originals()
    loaded, faults, slowest = 0, set(), (0.0, None)
    for seed in range(int(first), int(first) + int(count)):
        data, start = damaged(models, seed), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, SECONDS_EACH)
        try:
            loaded += try_to_load(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (frame.filename, frame.lineno) not in faults:
                faults.add((frame.filename, frame.lineno))
                print(f"seed {seed}:", *traceback.format_exception(error, -5), flush=True)
        slowest = max(slowest, (time.process_time() - start, seed))
    signal.setitimer(signal.ITIMER_PROF, 0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{loaded} of {count} loaded, with {len(faults)} distinct faults")
    print(f"slowest: {slowest[0]:.2f} s of CPU (seed {slowest[1]}); peak memory: {peak} MB")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
