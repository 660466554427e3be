"""Python on an emulated Orin processor, with the base package's dependencies. Use it for results, not timings."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.oracles import ORACLES

ROOT = ORACLES / "debian-arm64"
CHECKOUT = Path(__file__).parents[1]

needs_aarch64 = pytest.mark.skipif(not ROOT.exists(), reason="needs the directory that `make aarch64-install` creates")


def run_aarch64_python(*arguments, cpu="cortex-a76", **options):
    """Run `python *arguments` on this checkout's code, and return what it prints. `options` go to `subprocess`.

    A Cortex-A76 has an Orin's instructions, `sdot` and FP16 among them. Its /proc/cpuinfo is orin_cpuinfo.txt, whatever
    the `cpu`. The emulated Python cannot start another, and has no torch.
    """
    command = ["qemu-aarch64", "-cpu", cpu, "-L", ROOT, ROOT / "usr/bin/python3", *map(str, arguments)]
    environment = os.environ | {"PYTHONHOME": str(ROOT / "usr"), "PYTHONPATH": f"{CHECKOUT}:{ROOT / 'site'}"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling Python's own modules is slow here
    return subprocess.check_output(command, env=environment, text=True, **options)
