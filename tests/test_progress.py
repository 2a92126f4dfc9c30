"""The time left that a log shows."""

from types import SimpleNamespace

from bayesops import _progress


def test_a_slow_start_is_not_taken_for_the_pace(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=iter([0.0, 30.0, 32.0]).__next__)
    monkeypatch.setattr(_progress, "time", clock)
    with _progress.Reporter(visible=True).task("Sampling", 12) as advance:
        advance(1)
        advance(2)
    estimates = [line for line in capsys.readouterr().err.splitlines() if "left" in line]
    assert estimates == ["Sampling: about 20 s left"]
