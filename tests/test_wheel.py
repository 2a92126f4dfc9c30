"""The wheel holds the package with its data files, and nothing else."""

from pathlib import Path
from zipfile import ZipFile

from hatchling.build import build_wheel

ROOT = Path(__file__).parent.parent


def test_wheel_holds_exactly_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    kinds = ("*.py", "*.pyi", "*.cu", "*.h", "*.html", "*.xz", "*.npz", "py.typed")
    sources = (path for kind in kinds for path in (ROOT / "bayesops").rglob(kind))
    assert names == {path.relative_to(ROOT).as_posix() for path in sources}
    assert {"bayesops/py.typed", "bayesops/ops/mixture/kernels/noise.h"} <= names
