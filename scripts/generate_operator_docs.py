"""Write docs/operators.md from the operators' declarations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx import defs

from tenserve_engine.ops import BUILT_IN, Operator
from tenserve_engine.ops.registry import FUSED, MICROSOFT, ML

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# Operators

<!-- Written by scripts/generate_operator_docs.py. Edit that, not this page. -->

The engine runs the operators below. `tenserve inspect MODEL` lists any others that a model uses,
and `custom_ops` adds your own. Model-local functions run wherever their operators do.

- **Opsets** are those of the operator's domain; `13+` means up to the newest, which in `ai.onnx`
  is {newest}. Ranges are listed apart where the form or the meaning changed.
- **Batching** says whether rows of a batch can pass through the operator and stay apart. That
  also depends on the node: a sum over the batch axis mixes them. `model.batching` gives the verdict
  for a whole model, and also follows `Shape`, `Size`, `If`, `Loop` and `Scan`.

## Conformance

`pytest tests/engine/conformance` runs every node test of the onnx package: plain, optimized and
compiled. The few that cannot pass are listed with their reasons in
[test_node_tests.py](../tests/engine/conformance/test_node_tests.py), and fail the build if they
start to. `tenserve_engine.backend` offers the engine to ONNX's own tools:

```python
import numpy as np
from onnx import helper
from tenserve_engine import backend

node = helper.make_node("Relu", ["x"], ["y"])
outputs = backend.run_node(node, [np.array([-1, 2], np.float32)])
assert outputs["y"].tolist() == [0, 2]
```

## Where the standard leaves a choice

| Case | What happens |
|---|---|
| float16 and bfloat16 arithmetic | It is done in float32, and rounded at most once an operator |
| Integer `Div` or `Mod` by zero | An error |
| An index outside its axis | An error that names the index |
| `Cast` from a float to text | Eight significant digits, as in ONNX Runtime |
| `ReduceMean` of nothing | 0, as in ONNX Runtime and in an empty bag of torch's `EmbeddingBag` |
| NaN in `TopK` | It ranks above every number |
| `Reshape` of an empty tensor to `[0, -1]` | The zeros cancel: `[0, 3, 4]` becomes `[0, 12]` |

## One departure from it

Exporters write "to the end" in a `Slice` as exactly 10⁹, or as 2³¹ − 1 or more. On an axis of open
size the optimizer takes them at their word, so an axis that really is longer than that bound may
not be cut there. Give such an axis a fixed size, or load with `optimize=False`.
"""

# The loader turns it into a weight, so it has no declaration.
CONSTANT = "| Constant | 1+ | yes |"


def _opsets(operator: Operator) -> str:
    if operator.until is None:
        return f"{operator.since}+"
    return f"{operator.since}-{operator.until}".removesuffix(f"-{operator.since}")


def _row(name: str, versions: list[Operator]) -> str:
    versions = sorted(versions, key=lambda operator: operator.since)
    keeps_rows = any(operator.rows for operator in versions)
    return f"| {name} | {', '.join(map(_opsets, versions))} | {'yes' if keeps_rows else ''} |"


def _section(domain: str, operators: Iterable[Operator]) -> Iterator[str]:
    by_name = defaultdict(list)
    for operator in operators:
        by_name[operator.name].append(operator)
    rows = [_row(name, versions) for name, versions in by_name.items()]
    yield f"## {domain or 'ai.onnx'}\n"
    yield "| Operator | Opsets | Batching |\n|---|---|---|"
    yield from sorted(rows if domain else [*rows, CONSTANT], key=str.lower)
    yield ""


def render() -> str:
    lines = [INTRODUCTION.format(newest=defs.onnx_opset_version())]
    leading = ["", ML, MICROSOFT]
    for domain in leading + sorted({operator.domain for operator in BUILT_IN} - {*leading, FUSED}):
        lines += _section(domain, (operator for operator in BUILT_IN if operator.domain == domain))
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
