import logging
import os
import tempfile
from pathlib import Path

import pytest

from tests.support.arrays import reseed

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Compiled kernels are shared between test runs, but never with the user's own cache.
os.environ.setdefault("TENSERVE_CACHE_DIR", str(Path(tempfile.gettempdir(), "tenserve-test-cache")))


class _FailOnRecord(logging.Handler):
    def emit(self, record):
        pytest.fail(self.format(record))


# In use, a fusion or kernel that crashes is logged and its node runs in numpy. No test may do that.
logging.getLogger("tenserve_engine.passes.attempts").addHandler(_FailOnRecord())
logging.getLogger("tenserve_engine.device.linker").addHandler(_FailOnRecord(logging.WARNING))


# A test's random data must not depend on which tests ran before it.
@pytest.hookimpl(tryfirst=True)
def pytest_collectstart(collector):
    reseed(collector.nodeid)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    reseed(fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    reseed(item.nodeid)
