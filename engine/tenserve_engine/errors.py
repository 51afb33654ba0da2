"""Every error that the engine raises."""

from collections.abc import Sequence


class EngineError(Exception):
    """The root of the engine's errors. The message names the cause."""


class LoadError(EngineError):
    """The file is not a model that this engine can run."""


class UnsupportedOperators(LoadError):
    """The model uses operators that are unknown or not enabled; `operators` lists them all."""

    def __init__(self, message: str, operators: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.operators = tuple(operators)


class InputError(EngineError):
    """The run failed because of what the caller gave it, so other inputs may succeed."""


class MemoryLimitExceeded(InputError):
    """The run needs more than its `memory_limit`, so smaller inputs may succeed."""


class OutOfMemory(EngineError):
    """The host could not provide memory. The same call may succeed later."""


class RunCancelled(EngineError):
    """The run was abandoned because its caller cancelled it or its time ran out."""


class OperatorError(ValueError):
    """An operator's reason for refusing its inputs or attributes. The engine adds the node."""


class OverBudget(OperatorError):
    """An operator's refusal to pass the run's memory limit."""
