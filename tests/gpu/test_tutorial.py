import pytest

from tests.gpu.tools import cost_of
from tests.pages import ROOT, follow

pytestmark = pytest.mark.slow


def test_the_new_op_runs_on_a_device(device, gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("BAYESOPS_DEVICE", device)
    found = follow(ROOT / "docs" / "tutorials" / "new-op.md", tmp_path, monkeypatch)
    assert found["estimate"] == pytest.approx(2, rel=0.05)
    assert cost_of(gpu, found["saturation"](found["dose"], 3.0).eval)["launches"] > 0
