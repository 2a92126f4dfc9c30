"""Each model, at a small size, finds what was planted and saves its figure."""

import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

from models import (
    adstock,
    classifier,
    cox_process,
    deblurring,
    denoising,
    registration,
    tumour_deconvolution,
)

pytestmark = [pytest.mark.slow, pytest.mark.starts_first]


@pytest.fixture
def figure(tmp_path):
    yield str(tmp_path / "figure.png")
    assert plt.imread(tmp_path / "figure.png").std() > 0
    plt.close("all")


@pytest.mark.extra
@pytest.mark.parametrize("method", ["nuts", "advi"])
def test_purity_beats_the_pathologist(method, figure):
    _, scores = tumour_deconvolution.main(method, samples=20, genes=100, draws=200, figure=figure)
    assert scores["RMSE of the posterior mean"] < scores["RMSE of the pathologist"] / 2
    if method == "nuts":
        assert scores["Purities inside their 90% interval"] >= 0.75


@pytest.mark.extra
def test_registration_covers_the_true_shift(figure):
    idata, covered = registration.main(size=32, repeats=20, figure=figure)
    mean = idata.posterior.mean(("chain", "draw"))
    np.testing.assert_allclose(mean["shift"], registration.TRUE_SHIFT, atol=0.06)
    assert mean["angle"] == pytest.approx(registration.TRUE_ANGLE, abs=0.005)
    assert covered.mean() >= 0.85


@pytest.mark.extra
def test_the_denoiser_carries_over_to_another_image(figure):
    idata, psnr = denoising.main(patches=12, draws=100, figure=figure)
    assert psnr["Learned diffusion"] > psnr["Total variation"] - 0.3 > psnr["Noisy"] + 8
    assert idata.posterior["error"].mean() < denoising.NOISE / 2


def test_deblurring_sharpens_and_knows_where_it_errs(figure):
    _, scores = deblurring.main(size=32, draws=100, figure=figure)
    assert (
        scores["PSNR of the posterior mean (dB)"] > scores["PSNR of the blurred image (dB)"] + 1.5
    )
    assert scores["Correlation of sd and error"] > 0.3
    assert scores["Largest R-hat"] < 1.1


def test_the_classifier_reads_held_out_digits(figure):
    _, scores = classifier.main(training=400, draws=100, figure=figure)
    assert scores["Bayesian network"]["accuracy"] > 0.9
    assert scores["Bayesian network"]["calibration error"] < 0.15


@pytest.mark.parametrize("method", ["nuts", "ls-sgld"])
def test_the_cox_process_maps_the_intensity(method, figure):
    _, scores = cox_process.main(method, size=16, draws=150, figure=figure)
    assert scores["RMSE of the posterior mean"] < 0.8 * scores["RMSE of log(count + 0.5)"]
    assert scores["Cells inside their 90% interval"] == pytest.approx(0.9, abs=0.07)
    assert scores["Posterior sd, not surveyed"] > scores["Posterior sd, surveyed"]


def test_adstock_finds_how_long_each_channel_lasts(figure):
    _, scores = adstock.main(channels=3, draws=200, figure=figure)
    assert scores["Largest error of retention"] < 0.1
    assert scores["Largest error of effect"] < 0.15


def test_calibration_error_is_zero_only_if_confidence_is_earned():
    p, labels = np.tile([0.8, 0.2], (5000, 1)), np.random.default_rng(0).binomial(1, 0.2, 5000)
    assert classifier.score(p, labels)["calibration error"] < 0.03
    assert classifier.score(p, 0 * labels)["calibration error"] == pytest.approx(0.2)


def test_a_model_runs_as_a_script(figure, tmp_path):
    options = ["--channels", "3", "--draws", "100", "--figure", figure]
    command = [sys.executable, Path(adstock.__file__), *options]
    assert "r_hat" in subprocess.check_output(command, cwd=tmp_path, text=True)
