"""Matches the names in a header, or in a record, to a model's columns."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from tenserve.errors import InvalidRequest

_LISTED_NAMES = 20


def _as_converted(name: str) -> str:
    """The name that skl2onnx and onnxmltools give to the input for a column."""
    return re.sub(r"[^\w+]|^(?=[0-9])", "_", name)


def loosely(name: str) -> str:
    """A name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, _as_converted, loosely)


def match_names(wanted: Sequence[str], given: Sequence[str]) -> dict[str, list[int]]:
    """For each wanted name that is there, the places of the given ones that match it best."""
    found: dict[str, list[int]] = {}
    for spell in _SPELLINGS:
        taken = {place for places in found.values() for place in places}
        places: dict[str, list[int]] = {}
        for place, name in enumerate(given):
            if place not in taken:
                places.setdefault(spell(name), []).append(place)
        for name in wanted:
            if name not in found and spell(name) in places:
                found[name] = places.pop(spell(name))
        if len(found) == len(wanted):
            break
    return found


def find_columns(wanted: Sequence[str], given: Sequence[str], where: str) -> list[int]:
    """The place of each wanted name among those that `where` gives."""
    found = match_names(wanted, given)
    if absent := [name for name in wanted if name not in found]:
        raise InvalidRequest(f"{where} has no column {listed(absent)}; it has {listed(given)}")
    for name, places in found.items():
        if len(places) > 1:
            rivals = listed([given[place] for place in places])
            raise InvalidRequest(f"{where} has more than one column for {name!r}: {rivals}")
    return [found[name][0] for name in wanted]


def listed(names: Sequence[str]) -> str:
    shown = [f"{name!r:.60}" for name in names[:_LISTED_NAMES]]
    return ", ".join(shown + ["..."] * (len(names) > _LISTED_NAMES)) or "none"
