import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("release-0.1.0")


@pytest.fixture
def stored(tmp_path):
    """Gives a private copy of a folder that release 0.1.0 wrote."""
    return lambda name: Path(shutil.copytree(RELEASED / name, tmp_path / name))
