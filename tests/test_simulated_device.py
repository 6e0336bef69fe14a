"""The tests in ``devices``, on the simulated GPU. It cannot be taken out of a process again."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "tests/devices", "--device=simulated", "-q"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.fullmatch(r"\d+ passed(, \d+ warnings?)? in .*", run.stdout.splitlines()[-1])
