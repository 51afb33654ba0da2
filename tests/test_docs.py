"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import serving

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/**/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_python_examples_run(page, tmp_path):
    program = "\n".join(blocks(page, "python"))
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_curl_examples_get_the_demos_answers(tmp_path):
    (tmp_path / "app").symlink_to(ROOT / "app")
    answers = {}
    with serving() as server:
        for page in PAGES:
            for block in blocks(page, "sh"):
                commands = re.findall(r"^curl (?:.*\\\n)*.*", block, re.M)
                for command in (command for command in commands if "/digits" in command):
                    line = command.replace("localhost:8000", server.address)
                    line = line.replace("curl", "curl --silent --fail-with-body", 1)
                    done = subprocess.run(["sh", "-c", line], cwd=tmp_path, capture_output=True)
                    assert done.returncode == 0, (command, done.stdout)
                    answers.setdefault(name_of(page), done.stdout)
    assert b'"digit":[7]' in answers["README.md"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
