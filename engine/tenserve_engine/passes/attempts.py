"""Contains the failure of a fusion rule or a kernel's offer, so that the node runs in numpy."""

import logging
from collections.abc import Callable
from typing import TypeVar

from tenserve_engine.analysis.shapes import is_refused
from tenserve_engine.decline import Decline
from tenserve_engine.errors import EngineError, OperatorError
from tenserve_engine.ir import Node
from tenserve_engine.ops import Registry
from tenserve_engine.ops.site import Unknown

_log = logging.getLogger(__name__)
_Answer = TypeVar("_Answer")


def attempt(offer: Callable[[], _Answer], node: Node, operators: Registry) -> _Answer | Decline:
    """The offer's answer, or the reason that it failed. A fault of our own is logged."""
    try:
        return offer()
    except Unknown:
        return Decline("a type or shape that it needs is not known before the run")
    except OperatorError as error:
        return Decline(str(error))
    except (EngineError, MemoryError):
        raise
    except Exception as error:
        if is_refused(node, operators):  # If it ever runs, its operator will say why.
            return Decline("the node's inputs or attributes are not valid")
        _log.exception("%s is left to numpy, because optimizing it failed", node)
        return Decline(f"the engine failed with {type(error).__name__}: {error}")
