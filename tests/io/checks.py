import numpy as np
import pytest

from bayesops import InputError


def assert_same(found, expected):
    assert found.index.tolist() == expected.index.tolist()
    assert found.columns.tolist() == expected.columns.tolist()
    np.testing.assert_allclose(found.to_numpy(), expected.to_numpy(), rtol=1e-12)


def notes(frame):
    return " ".join(frame.attrs["notes"])


def assert_refused(call, *fragments):
    with pytest.raises(InputError) as caught:
        call()
    for fragment in fragments:
        assert fragment in str(caught.value)
