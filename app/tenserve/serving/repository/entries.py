"""The state of each version of a model, and the changes that its files call for."""

import enum
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tenserve.serving.model import ServedModel
from tenserve.serving.repository.naming import ModelFile
from tenserve.serving.statistics import Statistics


class State(enum.Enum):
    FOUND = "not loaded"
    LOADING = "loading"
    ON_DEMAND = "loads on its next request"
    READY = "ready"
    STALE = "served from an older file, since its newest failed to load"
    FAILED = "failed to load"
    UNLOADED = "unloaded"
    LEFT_OUT = "left out by its configuration"


@dataclass
class Entry:
    """One version's place in the repository, whether or not a model fills it."""

    state: State = State.FOUND
    model: ServedModel | None = None
    error: str = ""
    """Why its last load failed."""
    fingerprint: Hashable = None
    """The fingerprint of the files that were last tried."""
    is_required: bool = False
    """Whether it was there at the start, so that no other version stands in for it."""
    statistics: Statistics = field(default_factory=Statistics)
    steps: Collection[str] = ()
    """For a pipeline, the models that it runs."""
    last_size: int = 0
    """The bytes that its model held when it was last unloaded."""

    @property
    def can_answer(self) -> bool:
        return self.model is not None or self.state is State.ON_DEMAND

    @property
    def reason(self) -> str:
        """Why it is not served or, if it is, what is amiss."""
        if self.state in (State.STALE, State.FAILED):
            return self.error
        if self.model:
            return "; ".join(self.model.warnings)
        return "" if self.state is State.LOADING else self.state.value

    def fill(self, model: ServedModel) -> None:
        self.state, self.model, self.error = State.READY, model, ""

    def fail(self, error: str) -> None:
        self.state, self.error = State.STALE if self.model else State.FAILED, error

    def empty(self, state: State) -> None:
        self.state, self.model, self.error = state, None, ""


class Found(NamedTuple):
    """A version's file as it is now."""

    file: ModelFile
    fingerprint: Hashable
    is_wanted: bool


class Action(enum.Enum):
    LOAD = enum.auto()
    LEAVE_OUT = enum.auto()
    FORGET = enum.auto()


def reconcile(found: Sequence[Found], entries: Mapping[int, Entry]) -> dict[int, Action]:
    """What to do with each version of one model, to bring it into step with its files.

    A version stops serving only once a wanted one serves, so ask again after the loads.
    """
    files = {each.file.version: each for each in found}
    wanted = [version for version, each in files.items() if each.is_wanted]
    has_successor = any(version in entries and entries[version].can_answer for version in wanted)
    actions = {}
    for version in sorted({*files, *entries}):
        entry = entries.get(version) or Entry()
        may_stop = has_successor or not entry.model
        if version in wanted:
            was_tried = entry.state in (State.ON_DEMAND, State.READY, State.STALE, State.FAILED)
            is_current = was_tried and entry.fingerprint == files[version].fingerprint
            if not is_current and entry.state is not State.UNLOADED:
                actions[version] = Action.LOAD
        elif version not in files and may_stop:
            actions[version] = Action.FORGET
        elif may_stop and entry.state is not State.LEFT_OUT:
            actions[version] = Action.LEAVE_OUT
    return actions
