"""The summary survives a terminal that cannot show every name."""

import io
from types import SimpleNamespace

import pandas as pd
from rich.console import Console

from bayesops import _terminal


def test_letters_that_the_output_cannot_encode_become_question_marks(monkeypatch):
    written = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written, "cp1252"))
    _terminal.show_comparison(SimpleNamespace(run={"notes": ["Left out Zoë and 腫瘍."]}), "out")
    assert written.getvalue().decode("cp1252").splitlines()[0] == "Note: Left out Zoë and ??."


def test_a_narrow_terminal_cuts_no_name_and_no_number():
    sources = [f"central memory CD{n}-positive, alpha-beta T cell" for n in range(7)]
    rows = pd.MultiIndex.from_product([["x" * 50 + "1", "y"], sources], names=["sample", "source"])
    table = pd.DataFrame({"mean": 0.5, "lower": 0.25, "upper": 0.75}, rows).reset_index()
    console = Console(file=io.StringIO(), width=80)
    _terminal._print_tables(console, table, None)
    printed = console.file.getvalue()
    assert printed.count("0.500 (0.250-0.750)") == 14
    assert all(f"CD{n}-positive" in printed for n in range(7))
    assert "x1" in printed
