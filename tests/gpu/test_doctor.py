import re
import sys

import pytest

from bayesops import _doctor
from bayesops._gpu import registry
from bayesops._gpu.device import DeviceError
from bayesops.ops.framework import on_device
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.rbf.op import Rbf
from tests.gpu.tools import run_python, succeeded

pytestmark = pytest.mark.slow


@pytest.fixture
def nothing_installed(monkeypatch):
    monkeypatch.setattr(registry, "_runtimes", {})
    for kind in registry.BACK_ENDS:
        monkeypatch.delitem(sys.modules, f"bayesops._gpu.{kind}", raising=False)
        monkeypatch.setitem(sys.modules, f"py{kind}", None)


@pytest.mark.parametrize("kind", registry.BACK_ENDS)
def test_a_missing_back_end_says_what_to_install(nothing_installed, capsys, kind):
    hint = f'pip install ".[{kind}]"'
    with pytest.raises(DeviceError) as error:
        resolve_device(kind)
    assert hint in str(error.value)
    assert _doctor.run_doctor() == 0
    report = capsys.readouterr().out
    assert all(text in report for text in (hint, "pytensor", "vector features", "device: cpu"))


@pytest.mark.parametrize("name", ["cuda", "abacus"])
def test_an_unusable_default_device_fails(nothing_installed, monkeypatch, capsys, name):
    monkeypatch.setenv("BAYESOPS_DEVICE", name)
    assert _doctor.run_doctor() == 1
    assert "BAYESOPS_DEVICE cannot be used" in capsys.readouterr().out


def test_every_op_is_compared_and_a_mismatch_fails(device, monkeypatch, capsys):
    assert _doctor.run_doctor() == 0
    report = capsys.readouterr().out
    assert f"\n{device}: " in report
    assert all(op in report for op in _doctor.ops.__all__)

    wrong = on_device.Launches(lambda op, gpu, x, *others: [x])
    monkeypatch.setattr(Rbf, "gpu_launches", lambda op: wrong)
    on_device.compare_with_cpu.cache_clear()
    assert _doctor.run_doctor() == 1
    report = capsys.readouterr().out
    assert re.search("gaussian_rbf +FAILED: .* gives wrong results", report)
    assert set(re.findall(r"(\w+) +FAILED", report)) == {"gaussian_rbf"}


def test_importing_the_ops_loads_no_driver():
    script = "import sys, bayesops.ops; print({'pycuda', 'pyopencl', 'cuda'} & set(sys.modules))"
    assert succeeded(run_python("-c", script)).strip() == "set()"
