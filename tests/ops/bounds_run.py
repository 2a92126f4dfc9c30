"""Run the kernels in float32 with Numba's bounds checks on; `test_edges` starts it."""

import numba
import numpy as np

from tests.ops.cases import CASES
from tests.ops.driver import PYTHON, check_results, compile_case

WILD = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e19, -1e10, 1.0, -1.0]


def main():
    assert numba.config.BOUNDSCHECK
    rng = np.random.default_rng(0)
    for case in CASES:
        print(case, flush=True)
        function = compile_case(case, PYTHON, "float32")
        arrays = [array.astype("float32") for array in case.inputs.values()]
        check_results(case, function(*arrays), "float32")
        for position, array in enumerate(arrays):
            wild = np.where(rng.random(array.shape) < 0.7, rng.choice(WILD, array.shape), array)
            with np.errstate(all="ignore"):
                function(*arrays[:position], wild.astype("float32"), *arrays[position + 1 :])
    print(f"{len(CASES)} cases stayed in bounds")


if __name__ == "__main__":
    main()
