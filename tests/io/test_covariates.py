"""Columns of numbers in a sample sheet: labels, a quantity, or a refusal that says how to tell."""

import re

import numpy as np
import pandas as pd
import pytest

import bayesops as bo
from bayesops.deconvolution.io import read_covariates

N = np.arange(60)
SAMPLES = [f"s{n}" for n in N]
AGES = np.random.default_rng(0).normal(60, 12, 60).astype(int)


def read(header, values, suffix="", is_tested=False):
    sheet = pd.DataFrame({"sample": SAMPLES, "arm": N % 2, header: np.resize(values, 60)})
    found = read_covariates(sheet, [*([] if is_tested else ["arm"]), header + suffix], SAMPLES)
    return found.table[header], " ".join(found.notes)


@pytest.mark.parametrize(
    ("header", "values", "is_tested", "are_labels"),
    [
        ("batch", N % 6 + 1, False, True),
        ("Seq. Run No.", N % 20, True, True),
        ("patientID", 101 + N // 2, False, True),
        ("age_group", N % 3, True, True),
        ("Charge", N % 6 + 1, False, True),
        ("age", AGES, False, False),
        ("patient_age", 40 + N // 2, False, False),
        ("age_weeks", [8, 12, 16], False, False),
        ("Alter", AGES, False, False),
        ("days_on_study", 7 * AGES, False, False),
        ("stage", N % 4, True, False),
    ],
)
def test_whole_numbers_are_never_guessed_in_silence(header, values, is_tested, are_labels):
    column, notes = read(header, values, is_tested=is_tested)
    assert (column.dtype == "category") == are_labels
    other = ":quantity" if are_labels else ":labels"
    assert repr(header + other) in notes
    column, notes = read(header, values, other, is_tested)
    assert (column.dtype == "category") != are_labels
    assert not notes


@pytest.mark.parametrize(
    ("header", "values", "message"),
    [
        ("Proband", 101 + N // 2, "'Proband:labels' or 'Proband:quantity'"),
        ("necrosis", ["5%", "0.1", "20%"], "percentages, such as '20%', and plain numbers"),
        (
            "version",
            ["1.1", "1.2", "1.10"],
            "'1.1' and '1.10', which are two labels but one number",
        ),
    ],
)
def test_an_ambiguous_column_is_refused(header, values, message):
    with pytest.raises(bo.InputError, match=re.escape(message)):
        read(header, values)


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("version", ["1.1", "1.10"]),
        ("cluster", ["1.1", "1.10", "1.2"]),
        ("patient", ["1", "2", "3", "4", "5", "6", "7", "7b"]),
    ],
)
def test_labels_that_look_like_numbers_stay_apart(header, values):
    assert list(read(header, values)[0].cat.categories) == values


@pytest.mark.parametrize(
    ("values", "expected"),
    [(["0", "5%", "12.5%"], [0, 5, 12.5]), (["1", "1.0", "2.5", "3"], [1, 1, 2.5, 3])],
)
def test_quantities_may_be_written_in_several_ways(values, expected):
    assert list(read("necrosis", values)[0][: len(values)]) == expected
