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


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, [2]),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, [0.5]),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cpu_quotas(cgroups, tmp_path, membership, files, quotas):
    cgroups(membership, files)
    assert host.cgroup_quotas(tmp_path, tmp_path / "membership") == quotas
