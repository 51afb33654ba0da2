from pathlib import Path

import pytest

from tenserve.serving.repository.entries import Action, Entry, Found, State, reconcile
from tenserve.serving.repository.naming import ModelFile

LOAD, LEAVE_OUT, FORGET = Action.LOAD, Action.LEAVE_OUT, Action.FORGET
SAME, CHANGED, UNWANTED = ("old", True), ("new", True), ("old", False)

CASES = {
    "a new file": ({1: SAME}, {}, {1: LOAD}),
    "one that was only found": ({1: SAME}, {1: State.FOUND}, {1: LOAD}),
    "nothing changed": ({1: SAME}, {1: State.READY}, {}),
    "a changed file": ({1: CHANGED, 2: SAME}, {1: State.READY, 2: State.READY}, {1: LOAD}),
    "a failure is not tried again": ({1: SAME, 2: SAME}, {1: State.FAILED, 2: State.STALE}, {}),
    "until its file changes": ({1: CHANGED}, {1: State.FAILED}, {1: LOAD}),
    "an unloaded one stays so": ({1: CHANGED}, {1: State.UNLOADED}, {}),
    "a rollback": ({1: SAME}, {1: State.READY, 2: State.READY}, {2: FORGET}),
    "the last file is gone": ({}, {1: State.READY}, {}),
    "and never served": ({}, {1: State.FAILED}, {1: FORGET}),
    "a successor loads first": ({1: UNWANTED, 2: SAME}, {1: State.READY}, {2: LOAD}),
    "then takes over": ({1: UNWANTED, 2: SAME}, {1: State.READY, 2: State.READY}, {1: LEAVE_OUT}),
    "unless it failed": ({1: UNWANTED, 2: SAME}, {1: State.READY, 2: State.FAILED}, {}),
    "wanted again": ({1: SAME}, {1: State.LEFT_OUT}, {1: LOAD}),
}


@pytest.mark.parametrize(("files", "states", "actions"), CASES.values(), ids=CASES)
def test_reconciliation(files, states, actions):
    found = [Found(ModelFile("m", version, Path()), *file) for version, file in files.items()]
    entries = {
        version: Entry(state, object() if state in (State.READY, State.STALE) else None, "", "old")
        for version, state in states.items()
    }
    assert reconcile(found, entries) == actions
