"""Optionals. One that is empty is None; any other is just its element."""

from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, OptionalType, ValueType
from tenserve_engine.ops.flow.joins import Types, unwrapped
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.site import Site


def _optional_type(site: Site) -> Types:
    return [OptionalType(unwrapped(site.value(0).type if site.has(0) else site["type"]))]


@op("Optional", since=15, types=_optional_type)
def optional(element: Any = None, /, *, type: ValueType | None = None) -> Any:
    return element


@op("OptionalHasElement", since=15, shape=lambda site: ())
def optional_has_element(value: Any = None, /) -> Array:
    return np.array(value is not None)


@op("OptionalGetElement", since=15, types=lambda site: [unwrapped(site.value(0).type)])
def optional_get_element(value: Any, /) -> Any:
    if value is None:
        raise OperatorError("the optional is empty. Give it a value")
    return value
