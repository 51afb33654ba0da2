"""Write the tables of docs/operators.md from the operators' declarations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tenserve_engine.ops import BUILT_IN, Operator
from tenserve_engine.ops.registry import FUSED, MICROSOFT, ML

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"

MARKER = "<!-- scripts/generate_operator_docs.py writes the rest of this page. -->\n"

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
    introduction, _ = PAGE.read_text(encoding="utf-8").split(MARKER)
    lines = [introduction + MARKER]
    leading = ["", ML, MICROSOFT]
    for domain in leading + sorted({operator.domain for operator in BUILT_IN} - {*leading, FUSED}):
        lines += _section(domain, (operator for operator in BUILT_IN if operator.domain == domain))
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
