import pytest

from tenserve_engine import available_memory, host


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    return write


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "4000", "memory.high": "max"}, 4000),
        ("0::/", {"memory.max": "4000", "memory.high": "3000"}, 3000),
        ("0::/a/b", {"a/memory.high": "2000", "a/b/memory.max": "max"}, 2000),
        ("5:memory:/a", {"memory/a/memory.limit_in_bytes": "1000"}, 1000),
    ],
)
def test_the_lowest_memory_limit_holds(cgroups, membership, files, limit):
    cgroups(membership, files)
    assert available_memory() == limit


def test_with_no_limit_the_machines_memory_holds(cgroups):
    cgroups("5:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)})
    assert 2**28 < available_memory() < 2**50
