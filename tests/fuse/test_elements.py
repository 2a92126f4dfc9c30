"""The formula of a row has NumPy's value, whatever the graph does with its rows."""

import numpy as np
import pytensor.tensor as pt
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesops.fusion.elements import Elements
from bayesops.ops.rowwise.op import row_sum
from bayesops.rows import graphs
from tests.sgmcmc.test_rows import RAIN, REARRANGEMENTS, STEPS, THRESHOLDS, N, programs, run


@settings(max_examples=15)
@given(programs(STEPS | REARRANGEMENTS, st.integers(0, 2)))
def test_any_program_keeps_its_sum(program):
    """The formula is interpreted, since a kernel for each would take seconds to compile."""
    t, weights = pt.dscalar("t"), np.array([1.0, -0.3, 2.5, 0.7])
    known = {t: np.array(THRESHOLDS[0])}
    (term,) = graphs.freeze([weights * run(program, pt, pt.as_tensor(RAIN), t)], {}, known)
    elements = Elements((N,), known)
    result, leaves = elements.row_of(term), elements.leaves
    op, tables, _ = row_sum(result, leaves.columns, N, (leaves.parameters.size, 0), "cpu")
    (total,) = op.formula(leaves.parameters.vector(), None, *map(pt.constant, tables))
    for threshold in THRESHOLDS[1:3]:
        found = graphs.evaluate(total, {t: np.array(threshold)})
        np.testing.assert_allclose(found, weights @ run(program, np, RAIN, threshold), atol=1e-9)
