import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference vectors, real data and real count files."""
    folder = os.environ.get("BAYESOPS_TEST_DATA")
    if not folder:
        pytest.skip("set BAYESOPS_TEST_DATA to the folder with vectors/, data/ and formats/")
    return Path(folder)
