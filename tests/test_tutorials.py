"""Each tutorial runs, and finds what its text says that it finds."""

import arviz as az
import pandas as pd
import pytest

from tests.pages import ROOT, follow

pytestmark = [pytest.mark.slow, pytest.mark.starts_first]


@pytest.fixture
def tutorial(tmp_path, monkeypatch):
    folder = ROOT / "docs" / "tutorials"
    return lambda name: follow(folder / f"{name}.md", tmp_path, monkeypatch, ("python", "sh"))


def test_tumours(tutorial):
    found = tutorial("tumours")
    assert found["result"].converged
    assert found["tumor"]["mean"].corr(found["truth"]["tumor"]) > 0.95
    immune = found["comparison"].composition.set_index("source").loc["immune"]
    assert immune["lower"] > 0
    assert immune["q_value"] < 0.05
    is_planted = found["in_tumor"].isin(found["counts"].attrs["changed"])
    assert is_planted.sum() >= 20
    assert is_planted.mean() > 0.85


def test_cell_types(tutorial):
    found = tutorial("cell-types")
    assert found["result"].converged
    assert found["result"].warning_codes == ["batch_effect"]
    assert (found["first"] - found["second"]).std() < found["first"].std()
    assert found["calibrated"].proportions["sd"].mean() < found["result"].proportions["sd"].mean()
    assert "missing_source" in found["incomplete"].warning_codes


@pytest.mark.extra
def test_flights(tutorial, shared, tmp_path):
    pd.read_csv(shared / "data/flights/flights.csv.gz")[::10].to_csv(tmp_path / "flights.csv")
    found = tutorial("flights")
    means = found["summary"]["mean"]
    assert found["summary"]["r_hat"].max() < 1.05
    assert means["slope"] > 0
    assert means["day_sd"] > 2 * means["sd"]
    assert found["loo"].pareto_k.max() < 0.7


def test_own_model(tutorial):
    found = tutorial("own-model")
    truth, sd = found["true_fraction"], found["images"]["posterior sd"]
    assert ((found["lower"] < truth) & (truth < found["upper"])).mean() > 0.8
    assert sd[:4, :4].mean() > sd[4:, 4:].mean()
    assert az.rhat(found["idata"], var_names="tumour")["tumour"].max() < 1.05


def test_new_op(tutorial):
    assert tutorial("new-op")["estimate"] == pytest.approx(2, rel=0.05)
