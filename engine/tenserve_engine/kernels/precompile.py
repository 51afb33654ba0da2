"""Compiles every kernel ahead of time, into the installed package, for several instruction sets.

    python -m tenserve_engine.kernels.precompile [SET ...]

A process on a CPU with one of these sets then links that code, and never compiles.
"""

import argparse
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import tenserve_engine.kernels.selection  # noqa: F401 (it declares every routine)
from tenserve_engine.device.linker import Compiled, compile_here, prebuilt_archive
from tenserve_engine.device.routine import ROUTINES
from tenserve_engine.device.target import TARGET, TRIPLE, Target, targets_of
from tenserve_engine.device.thread_pool import POOL_ROUTINES
from tenserve_engine.host import available_threads

_RARE = {"sse2", "avx"}


def write_archive(names: list[str]) -> None:
    """Compile these routines, and all that they call, for this process's target."""
    entries: dict[str, bytes] = {}
    while names:
        if (name := names.pop()) not in entries:
            entries[name] = compile_here(name)
            names += Compiled.from_bytes(entries[name]).callees
    path = prebuilt_archive(TARGET)
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".draft")
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, entry in sorted(entries.items()):
            archive.writestr(name, entry)
    draft.replace(path)
    print(f"{TARGET.name}: {len(entries)} routines, {path.stat().st_size:,} bytes")


def _compile_in_child(target: Target) -> int:
    """A process has one target, so each gets a process. Returns its exit status."""
    cpu = {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.llvm_features}
    command = [sys.executable, "-m", "tenserve_engine.kernels.precompile", target.name]
    return subprocess.run(command, env=os.environ | cpu, check=False).returncode


def main() -> None:
    targets = {target.name: target for target in targets_of(TRIPLE)}
    common = [name for name in targets if name not in _RARE]
    parser = argparse.ArgumentParser(description="Compile every kernel ahead of time.")
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"default: {' '.join(common)}")
    names = list(dict.fromkeys(parser.parse_args().sets or common))
    if unknown := [name for name in names if name not in targets]:
        parser.error(f"{unknown[0]} is not one of {', '.join(targets)}")
    if names == [TARGET.name]:
        write_archive([*POOL_ROUTINES, *ROUTINES])
        return
    with ThreadPoolExecutor(available_threads()) as pool:
        sys.exit(any(list(pool.map(_compile_in_child, map(targets.__getitem__, names)))))


if __name__ == "__main__":
    main()
