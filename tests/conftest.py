import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real benchmark data, which the repository does not ship."""
    folder = os.environ.get("STEPCREDIT_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set STEPCREDIT_TEST_DATA (see docs/development.md)")
    return Path(folder)
