"""Ways to run the `tenserve` command."""

import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import BytesIO, StringIO, TextIOWrapper
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tenserve.cli import main
from tests.support.server import PATIENCE


def tenserve(line, exit_code=0, stdin=b""):
    """Run a command line in this process, check its exit code, and return what it printed."""
    with (
        patch("sys.argv", ["tenserve", *shlex.split(line)]),
        patch("sys.stdin", TextIOWrapper(BytesIO(stdin))),
        redirect_stdout(StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
        pytest.raises(SystemExit) as ending,
    ):
        main()
    assert ending.value.code == exit_code, stderr.getvalue()
    return SimpleNamespace(stdout=stdout.getvalue(), stderr=stderr.getvalue())


def command(*arguments, text=True):
    """Run `tenserve ARGUMENTS` in a process of its own, and return the completed process."""
    words = [sys.executable, "-m", "tenserve", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=text, timeout=PATIENCE)
