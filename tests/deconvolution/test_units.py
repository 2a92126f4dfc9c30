"""Fractions are shares of the cells only where each type's mRNA content is known."""

import numpy as np
import pandas as pd
import pytest

import bayesops as bo
from bayesops.deconvolution import io
from tests.io.checks import assert_refused

CONTENT = pd.Series({"T cell": 1000.0, "monocyte": 4000.0, "NK": 2000.0})
CELLS = pd.DataFrame(np.random.default_rng(1).dirichlet([5, 5, 5], 4), list("abcd"), CONTENT.index)
RNA = (CELLS * CONTENT).div(CELLS @ CONTENT, axis=0)


def mean_counts_per_cell():
    """The first 300 genes are markers, and hold far more of one type's RNA than of the others'."""
    values = np.random.default_rng(0).lognormal(0, 1.5, (900, 1)) * np.ones(3)
    values[:300] *= np.tile(np.diag([100, 10, 3]) + 0.05, (100, 1))
    table = pd.DataFrame(values, columns=CONTENT.index).add_prefix("g", axis=0)
    return table / table.sum() * CONTENT


PER_CELL = mean_counts_per_cell()
CPM = PER_CELL / CONTENT * 1e6
BULK = (CPM @ RNA.T).round()


def fit(reference, **options):
    quick = {"method": "laplace", "draws": 400, "random_seed": 0, "progressbar": False}
    return bo.deconvolve(BULK, reference=reference, **quick, **options)


@pytest.mark.parametrize(
    ("reference", "content", "unit"),
    [
        (PER_CELL, None, "cells"),
        (PER_CELL[:300], None, "cells"),
        (CPM / 100, None, "reads"),
        (CPM[:300], None, "reads"),
        ((CPM * [1, 3, 9]).round(), None, "reads"),
        (CPM[:300], CONTENT / 7, "cells"),
        (PER_CELL * [2, 0.3, 1], CONTENT.to_dict(), "cells"),
    ],
    ids=["per cell", "its markers", "scaled", "CPM markers", "libraries", "given", "replaced"],
)
def test_the_fractions_are_in_the_unit_that_the_result_names(reference, content, unit):
    result = fit(reference, content=content)
    assert result.run["options"]["unit"] == unit
    assert ("shares of the RNA" in result.unit) == (unit == "reads")
    means = result.proportions.set_index(["sample", "source"])["mean"]
    np.testing.assert_allclose(means, (CELLS if unit == "cells" else RNA).stack(), atol=0.04)
    shown = [row["content"] for row in result.run["reference_types"].values()]
    assert (None in shown) == (unit == "reads")


@pytest.mark.parametrize(
    "text",
    [
        "source,content\nT cell,1\nmonocyte,2.5\nNK,0.8\n",
        "NK\t0.8\nt_cell\t1\nMonocyte\t2.5\nB\t3\n",
        '"","x"\n"T cell",1\n"monocyte",2.5\n"NK",0.8\n',
        "Sizes\n\nCell type;Cells;mRNA content\nT cell;30;1\nmonocyte;9;2,5\nNK;4;0,8\n",
    ],
)
def test_content_as_users_save_it(text, tmp_path):
    (path := tmp_path / "content.csv").write_text(text)
    reference = io.with_content(bo.read_reference(CPM), path)
    assert reference.types["content"].to_dict() == {"T cell": 1, "monocyte": 2.5, "NK": 0.8}


def test_unusable_content_is_refused():
    assert_refused(lambda: fit(CPM, content=CONTENT[:2]), "no content for 'NK'")
    assert_refused(lambda: fit(CPM, content=CONTENT * [1, 0, 1]), "'monocyte'", "above zero")
    assert_refused(lambda: fit(CPM, content={**CONTENT, "nk": 5}), "'nk' is listed twice")
    assert_refused(lambda: fit(CPM, content=CONTENT, unit="reads"), "--content", "--unit reads")
