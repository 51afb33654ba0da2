import tempfile
from pathlib import Path

import pytest

from tests.support.node_tests import node_tests


def _all_node_tests(config):
    if hasattr(config, "cache"):
        return node_tests(config.cache.mkdir("node-tests"))
    with tempfile.TemporaryDirectory() as folder:
        return node_tests(Path(folder))


@pytest.fixture(scope="session")
def node_test_names(pytestconfig):
    return {test.name for test in _all_node_tests(pytestconfig)}


def pytest_generate_tests(metafunc):
    if "node_test" in metafunc.fixturenames:
        tests = _all_node_tests(metafunc.config)
        metafunc.parametrize("node_test", tests, ids=[test.name for test in tests])
