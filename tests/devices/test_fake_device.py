import shutil
import subprocess
import sys

import pytest

from tests.devices import fake


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux's g++")
def test_all_that_needs_an_accelerator_passes_on_the_fake_one():
    command = [sys.executable, "-m", "pytest", "-q", "tests/devices/accelerated"]
    done = subprocess.run(
        command, cwd=fake.ROOT, env=fake.environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
