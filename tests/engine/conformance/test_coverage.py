"""The registry against the standard's own list of operators."""

import pytest
from onnx import defs, helper

from scripts.generate_operator_docs import PAGE, render
from tenserve_engine.ops import BUILT_IN
from tenserve_engine.ops.registry import ML
from tenserve_engine.ops.schemas import schema_of

OPSETS = {
    "": range(7, defs.onnx_opset_version() + 1),
    ML: range(1, defs.onnx_ml_opset_version() + 1),
}


def uses(domain):
    """Each operator's schema at each opset. Constant is left out: the loader resolves it."""
    names = {schema.name for schema in defs.get_all_schemas() if schema.domain == domain}
    for name in sorted(names - {"Constant"}):
        for opset in OPSETS[domain]:
            schema = schema_of(domain, name, opset)
            if schema and not schema.deprecated:
                yield name, opset, schema


@pytest.mark.parametrize("domain", OPSETS)
def test_every_operator_is_declared_at_every_opset(domain):
    missing = [(name, v) for name, v, _ in uses(domain) if not BUILT_IN.find(domain, name, v)]
    assert not missing


@pytest.mark.parametrize("domain", OPSETS)
def test_every_attribute_is_taken_with_the_standards_default(domain):
    faults = set()
    for name, opset, schema in uses(domain):
        operator = BUILT_IN.find(domain, name, opset)
        for key, attribute in schema.attributes.items() if operator else ():
            if key not in operator.attribute_parameters:
                faults.add(f"{name}-{schema.since_version} does not take {key}")
            elif attribute.default_value.type:
                default = helper.get_attribute_value(attribute.default_value)
                if not same_default(operator.defaults.get(key), default):
                    faults.add(f"{name}-{schema.since_version}'s {key} should be {default}")
            elif not attribute.required and key not in operator.defaults:
                faults.add(f"{name}-{schema.since_version} requires the optional {key}")
    assert not faults


def same_default(ours, standard):
    """A list may be left empty, for the operator to fill in at the length that it needs."""
    if isinstance(standard, list):
        return not ours or all(same_default(*pair) for pair in zip(ours, standard, strict=True))
    return ours == (standard.decode() if isinstance(standard, bytes) else pytest.approx(standard))


def test_the_page_of_operators_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run scripts/generate_operator_docs.py"
