import matplotlib.pyplot as plt
import pytest

from models import mutational_signatures

pytestmark = pytest.mark.slow


def test_the_planted_signature_and_shares_are_found(tmp_path):
    figure = tmp_path / "figure.png"
    _, scores = mutational_signatures.main(tumours=16, signatures=4, draws=150, figure=figure)
    assert scores["Cosine of the new signature"] > 0.98
    assert scores["RMSE of the shares"] < scores["RMSE of NNLS with the known signatures"] / 4
    assert plt.imread(figure).std() > 0
    plt.close("all")
