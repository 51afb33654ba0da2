"""Random one-node cases over each operator's attributes, inputs and opsets.

They stay within what ONNX Runtime computes rightly; `test_against_the_standard.py` has the rest.
"""

from tests.engine.ops.nn.sweeps import (  # noqa: F401 (fills SWEEPS)
    contrib,
    hybrid,
    layers,
    retired,
    vendor,
    vision,
    windows,
)
from tests.engine.ops.nn.sweeps.dice import SWEEPS, Dice

__all__ = ["SWEEPS", "Dice"]
