"""The notebooks run at a reduced size, and are committed with a full run's outputs."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parent.parent / "notebooks"
NOTEBOOKS = [
    "hosted_gpu",
    "rnamix",
    "rnamix_from_single_cells",
    pytest.param("flights", marks=pytest.mark.extra),
    pytest.param("image_models", marks=pytest.mark.extra),
    pytest.param("sgld_against_nuts", marks=pytest.mark.extra),
]


def figures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_outputs_are_whole_and_small(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert "site-packages" not in path.read_text("utf-8")
    assert path.stat().st_size < 700_000


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_runs(name, request, monkeypatch):
    assert len(NOTEBOOKS) == len(list(FOLDER.glob("*.ipynb"))), "add the new one to NOTEBOOKS"
    monkeypatch.setenv("BAYESOPS_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    if "rnamix" in name:
        monkeypatch.setenv("RNAMIX_FOLDER", str(request.getfixturevalue("rnamix_folder")))
    if name == "flights":
        file = request.getfixturevalue("shared") / "data/flights/flights.csv.gz"
        monkeypatch.setenv("FLIGHTS_FILE", str(file))
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    committed = figures(notebook)
    NotebookClient(notebook, timeout=900).execute(cwd=FOLDER)
    assert figures(notebook) == committed > 0
