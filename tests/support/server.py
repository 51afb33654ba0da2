"""The real server, in a process of its own, on a free port of the loopback interface."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

PATIENCE = 300


def wait_until(condition, what="a condition", seconds=PATIENCE):
    """Poll until `condition()` is true, and return it."""
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


class Server:
    """`url` is its address, `address` that without the scheme, and `http` a client for it."""

    def __init__(self, process, log_file, **client_options):
        self.process, self._log_file = process, log_file
        found = wait_until(lambda: self._running() and re.search(r'on (http[^\s"]+)', self.log))
        self.url = found[1].replace("0.0.0.0", "127.0.0.1")
        self.address = self.url.partition("://")[2]
        self.http = httpx.Client(
            base_url=self.url, timeout=PATIENCE, trust_env=False, **client_options
        )

    @property
    def log(self):
        return self._log_file.read_text()

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self._running() and self.http.get("/v2/health/ready").status_code == 200
        return False

    def stop(self, sig=signal.SIGTERM):
        """Send a signal, and return the exit status."""
        self.process.send_signal(sig)
        return self.process.wait(PATIENCE)

    def _running(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        return True


@contextmanager
def serving(*arguments, env=None, wait=True, before_exec=None, **client_options):
    """`tenserve serve ARGUMENTS`, ready unless `wait` is off, and ended afterwards."""
    command = [sys.executable, "-m", "tenserve", "serve", "--port", "0", *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | (env or {}), preexec_fn=before_exec
        )
        try:
            server = Server(process, Path(log.name), **client_options)
            try:
                if wait:
                    wait_until(server.is_ready, "readiness")
                yield server
            finally:
                server.http.close()
        finally:
            process.kill()
            process.wait()
