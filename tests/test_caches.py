"""Caches that are damaged or cannot be written cost time, and nothing else."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesops import _caches

VARIABLES = ("BAYESOPS_CACHE_DIR", "NUMBA_CACHE_DIR", "MPLCONFIGDIR", "POCL_CACHE_DIR")
PACKAGE = Path(_caches.__file__).parents[1]

linux_folders = pytest.mark.skipif(sys.platform != "linux", reason="it sets HOME and XDG's folders")

COMPILE = """
from bayesops._cpu.jit import kernel

@kernel
def ours(x):
    return x + 1
"""
COMPILE_AFTER_DAMAGE = """
from pathlib import Path
import code_to_cache, importlib

def compiled():
    function = importlib.reload(code_to_cache).ours
    assert function(1) == 2
    return len(function.stats.cache_misses)

print(compiled(), compiled())
for damage in [
    lambda content: b"",
    lambda content: content[: len(content) // 2],
    lambda content: content[:200] + bytes(50) + content[250:],
]:
    for path in Path("__pycache__").glob("*.nbc"):
        path.write_bytes(damage(path.read_bytes()))
    print(compiled(), compiled())
"""
AS_THE_COMMAND = "from bayesops._command_caches import set_up_caches; set_up_caches()"


@pytest.fixture
def run(tmp_path):
    """Runs Python with a home that not even root can write to."""
    (tmp_path / "file").touch()
    (tmp_path / "temporary").mkdir()
    (tmp_path / "code_to_cache.py").write_text(COMPILE)
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in VARIABLES and not name.startswith(("XDG_", "PYTENSOR"))
    }
    places = {"HOME": tmp_path / "file/home", "TMPDIR": tmp_path / "temporary"}

    def run(script, status=0, **variables):
        added = places | {"PYTHONPATH": PACKAGE} | variables
        process = subprocess.run(
            [sys.executable, "-c", script],
            cwd=tmp_path,
            env=inherited | {name: str(value) for name, value in added.items()},
            capture_output=True,
            text=True,
        )
        assert process.returncode == status, process.stderr
        return process

    return run


def test_damaged_code_is_compiled_again_and_replaced(run, tmp_path):
    process = run(COMPILE_AFTER_DAMAGE, HOME=tmp_path)
    assert process.stdout.splitlines() == ["1 0"] * 4
    assert not process.stderr


@linux_folders
def test_kernels_of_a_read_only_install_and_home_use_a_temporary_cache(run, tmp_path):
    (tmp_path / "__pycache__").touch()
    script = "from code_to_cache import ours; print(ours(1), len(ours.stats.cache_misses))"
    first, second = run(script), run(script)
    assert (first.stdout, second.stdout) == ("2 1\n", "2 0\n")
    [root] = (tmp_path / "temporary").glob("bayesops-*")
    [note] = first.stderr.splitlines()
    assert str(root) in note and "BAYESOPS_CACHE_DIR" in note


@linux_folders
@pytest.mark.slow
def test_the_command_runs_in_a_read_only_home(run, tmp_path):
    script = """
import sys
from bayesops.cli import main
sys.argv[1:] = "demo --quiet --draws 10 --tune 10 --chains 1 -o result".split()
main()
"""
    process = run(script, status=3)  # ten draws do not converge
    assert (tmp_path / "result/report.html").exists()
    assert process.stderr.count("BAYESOPS_CACHE_DIR") == 1


@linux_folders
def test_the_command_needs_none_of_pytensor_s_caches(run, tmp_path):
    (tmp_path / "settings").write_text(f"[global]\nbase_compiledir = {tmp_path}/file/compiled")
    script = f"""
{AS_THE_COMMAND}
import pytensor, pytensor.tensor as pt
damaged = pytensor.config.compiledir / "lazylinker_ext"
damaged.mkdir()
(damaged / "__init__.py").write_text("_vers")
x = pt.dscalar()
print([pytensor.function([x], x + 1, mode=mode)(1).item() for mode in ("FAST_COMPILE", "NUMBA")])
"""
    process = run(script, HOME=tmp_path, PYTENSORRC=tmp_path / "settings")
    assert (process.stdout, process.stderr) == ("[2.0, 2.0]\n", "")
    assert not list(tmp_path.rglob("*.nbi"))


@linux_folders
def test_the_command_moves_only_what_cannot_be_written_and_to_the_folder_given(run, tmp_path):
    process = run(
        f"{AS_THE_COMMAND}; import json, os; print(json.dumps(dict(os.environ)))",
        BAYESOPS_CACHE_DIR=tmp_path / "given",
        MPLCONFIGDIR=tmp_path / "plots",
        NUMBA_CACHE_DIR=tmp_path / "file/numba",
    )
    variables = json.loads(process.stdout)
    assert variables["NUMBA_CACHE_DIR"] == str(tmp_path / "given/numba")
    assert variables["MPLCONFIGDIR"] == str(tmp_path / "plots")
    assert not process.stderr


@linux_folders
def test_the_temporary_cache_lasts_unless_others_can_write_to_it(run):
    script = "from bayesops._caches import cache_folder; print(cache_folder('models'), end='')"
    first, second = (Path(run(script).stdout) for _ in range(2))
    assert first == second and first.stat().st_mode & 0o777 == 0o700
    first.parent.chmod(0o777)
    third = Path(run(script).stdout)
    assert third.parent != first.parent and not third.parent.exists()


@linux_folders
def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("BAYESOPS_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert _caches.cache_folder("models") == tmp_path / "bayesops/models"
    assert (tmp_path / "bayesops/models").is_dir()


def test_trying_a_folder_leaves_nothing_in_it(tmp_path):
    assert _caches.is_writable(tmp_path / "new" / "folder")
    assert not list(tmp_path.iterdir())


@given(st.binary(min_size=1), st.data())
def test_any_cut_or_changed_byte_is_noticed(content, data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "entry")
        _caches.write_cached(path, content)
        assert _caches.read_cached(path) == content
        stored = path.read_bytes()
        at = data.draw(st.integers(0, len(stored) - 1))
        for damaged in (stored[:at], stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :]):
            path.write_bytes(damaged)
            assert _caches.read_cached(path) is None
