import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs the gcs extra")
def test_a_work_directory_in_a_bucket():
    """Runs in_bucket.py in a process of its own, where Google's clients know only the stand-in."""
    command = [sys.executable, "-m", "pytest", "-p", "tests.storage.bucket", "--tb=short"]
    tests = Path(__file__).with_name("in_bucket.py")
    result = subprocess.run(
        [*command, tests], cwd=tests.parents[2], capture_output=True, text=True, timeout=1800
    )
    assert result.returncode == 0, result.stdout + result.stderr
