"""Random one-node cases over each operator's attributes, inputs and opsets.

They stay within what ONNX Runtime computes rightly; `test_against_the_standard.py` has the rest.
"""

import importlib

from tests.engine.ops.nn.sweeps.dice import SWEEPS, Dice, case, microsoft

for _family in ".layers", ".vision", ".windows", "..microsoft_sweeps":
    importlib.import_module(_family, __name__)

__all__ = ["SWEEPS", "Dice", "case", "microsoft"]
