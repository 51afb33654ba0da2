from tests.support.rule_checks import assert_rules_hold


def test_rules(node_test):
    assert_rules_hold(node_test.model, node_test.inputs)
