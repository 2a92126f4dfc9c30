import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bayesops.deconvolution.io import read_written_csv, write_csv
from tests.io.checks import assert_refused

TEXT = ("sample", "source", "by")
LABELS = st.text("=+-@'\"\t\r\n ,;01aNAé", min_size=1, max_size=5)


@given(st.lists(LABELS, min_size=1, max_size=4))
@example(["001", "1e5", "NA", "True"])
@example(["=1+1", "'=1+1", " @x", "-5"])
def test_labels_stay_text_and_come_back(tmp_path_factory, labels):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    frame = pd.DataFrame({"sample": labels, "mean": 0.5, "source": labels[::-1]})
    write_csv(frame, path)
    with path.open(newline="", encoding="utf-8") as stream:
        cells = [cell for row in csv.reader(stream) for cell in row]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    pd.testing.assert_frame_equal(read_written_csv(path, TEXT), frame)


def test_numbers_stay_numbers(tmp_path):
    frame = pd.DataFrame(
        {"sample": ["", "2"], "mean": [np.nan, -1 / 3], "n": [-1, 2], "odd": [True, False]}
    )
    write_csv(frame, tmp_path / "a.csv")
    pd.testing.assert_frame_equal(
        read_written_csv(tmp_path / "a.csv", TEXT), frame, check_exact=True
    )
    assert pd.read_csv(tmp_path / "a.csv")["n"].tolist() == [-1, 2]


def test_a_lost_file(tmp_path):
    assert_refused(lambda: read_written_csv(tmp_path / "a.csv", TEXT), "a.csv", "missing")


@given(st.lists(st.floats(), min_size=1, max_size=20))
@example([1.0, -0.0, 1e22, 123456789012345680.0])
@example([0.1 + 0.2, 0.057383733417660336, 5e-324])
def test_floats_come_back_exactly(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "floats.csv"
    frame = pd.DataFrame({"mean": values})
    write_csv(frame, path)
    pd.testing.assert_frame_equal(read_written_csv(path, TEXT), frame, check_exact=True)


def test_empty_text_and_missing_numbers_stay_apart(tmp_path):
    frame = pd.DataFrame({"source": ["", ""], "r_hat": np.nan, "by": ["", "001"]})
    for table in (frame, frame[:0][["source"]]):
        write_csv(table, tmp_path / "a.csv")
        pd.testing.assert_frame_equal(read_written_csv(tmp_path / "a.csv", TEXT), table)


@pytest.mark.parametrize("content", ['sample,mean,sd\n"a",0.5,0.1\n"b",0.', ""])
def test_a_table_cut_short_is_refused(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert_refused(lambda: read_written_csv(tmp_path / "a.csv", TEXT), "a.csv", "damaged")
