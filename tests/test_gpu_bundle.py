"""The offline bundle's own logic. `make gpu-rehearsal` runs a whole bundle."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from scripts.gpu_bundle import build, contents
from scripts.gpu_bundle.imports import unprovided
from scripts.gpu_bundle.node import jobs, scratch, table, versions
from scripts.gpu_bundle.node.stages import STAGES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the bundle is for Linux")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def package(name, version, *requirements):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requirements)]
    return {f"{name}-{version}.dist-info/METADATA": "\n".join(lines)}


def test_each_unsuitable_package_is_named_with_what_needs_it(tmp_path):
    installed = package("model", "2", "solver>=1.18", "absent", "plots; extra == 'plots'")
    installed |= package("solver", "1.9") | package("compiler", "0.70")
    path = [str(write(tmp_path, installed))]
    found, unmet = versions.survey(["model>=2", "compiler>=0.68,<0.69"], path)
    assert versions.complaints(found, unmet) == [
        "absent is missing: model needs it.",
        "compiler 0.70 does not suit: bayesops needs <0.69,>=0.68.",
        "solver 1.9 is too old: model needs >=1.18.",
    ]


def test_a_new_dependency_travels_in_the_bundle():
    assert contents.travelling(["brand-new==1", "llvmlite==0.50", "jaxlib==1"]) == ["brand-new==1"]


def test_an_import_that_nothing_provides_is_found_through_other_files(tmp_path):
    files = {
        "checks/first.py": "import os, yaml\nfrom checks import second",
        "checks/second.py": "from absent.part import name\ndef later():\n    import optional",
    }
    missing = unprovided([write(tmp_path, files) / "checks/first.py"], tmp_path, {"pyyaml"})
    assert {name: str(file) for name, file in missing.items()} == {"absent": "checks/second.py"}


def test_the_stages_import_only_what_the_node_or_the_bundle_has():
    needed = contents.requirements()
    found, _ = versions.survey(needed, sys.path)
    packages = {*found, *map(contents.name_of, needed)}
    assert unprovided(contents.entry_points(), contents.ROOT, packages) == {}


def test_a_bundle_that_is_too_large_is_refused(tmp_path):
    write(tmp_path, {"large": "x" * 2**20, "small": "x"})
    with pytest.raises(SystemExit, match=r"the limit is 1\. The largest file is large"):
        build.check_size(tmp_path.iterdir(), 1)


def test_an_archive_is_unpacked_again_only_when_it_changes(tmp_path):
    archive = tmp_path / "part.tar.xz"
    build.pack(archive, write(tmp_path / "first", {"old.py": ""}))
    assert [scratch.unpack([archive], tmp_path) for _ in range(2)] == [["part"], []]
    build.pack(archive, write(tmp_path / "second", {"new.py": ""}))
    assert scratch.unpack([archive], tmp_path) == ["part"]
    assert os.listdir(tmp_path / "unpacked" / "part") == ["new.py"]

    archive.write_bytes(archive.read_bytes()[:60])
    with pytest.raises(OSError, match=r"is damaged.*Copy it again"):
        scratch.unpack([archive], tmp_path)
    assert os.listdir(tmp_path / "unpacked") == []


def supervised(folder, seconds, monkeypatch, **scripts):
    """Run shell scripts as jobs. Those that read their input are the timed ones."""
    monkeypatch.setattr(jobs, "_GRACE_SECONDS", 0.2)
    monkeypatch.setattr(jobs, "_POLL_SECONDS", 0.02)
    planned = [jobs.Job(n, ["sh", "-c", s], is_timed="cat" in s) for n, s in scripts.items()]
    processes = [jobs.Process(job, folder, os.environ, folder / job.name) for job in planned]
    try:
        jobs.supervise(processes, time.monotonic() + seconds, lambda ended: None)
    finally:
        jobs.stop(processes)
    return processes


def test_a_benchmark_is_alone_while_it_times_and_a_long_check_goes_on_after(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_SHARE_FOR_CHECKS", 0.005)
    timed = "cat; sleep 0.1; echo {0} >> order; sleep 0.2; echo {0} >> order; touch {0}.done"
    check = "until [ -e second.done ]; do echo check >> order; sleep 0.02; done; echo end >> order"
    scripts = {name: timed.format(name) for name in ("first", "second")}
    processes = supervised(tmp_path, 60, monkeypatch, check=check, **scripts)
    assert {process.outcome for process in processes} == {"passed"}
    order = " ".join((tmp_path / "order").read_text().split())
    assert re.fullmatch("(check )*first first second second (check )?end", order)


def test_a_benchmark_that_hangs_keeps_its_rows_and_spares_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_SHARE_KEPT_FOR_EACH", 0.5)
    stubborn = "trap '' INT; cat; echo '### Times'; echo \"| $((6 * 7)) |\"; sleep 600"
    processes = supervised(tmp_path, 2, monkeypatch, hung=stubborn, later="cat; echo Why; exit 1")
    written = table.markdown(["A heading"], processes)
    assert re.search(r"\| hung \| ran out of time .*\n\| later \| failed \| \d+ \| Why \|", written)
    assert written.endswith("\n### Times\n\n| 42 |\n")


@pytest.fixture
def run(tmp_path):
    """`run` in a bundle of mock packages, whose solver is too old."""
    bundle = tmp_path / "gpu-bundle"
    shutil.copytree(contents.HERE / "node", bundle / "node")
    shutil.copy(contents.HERE / "run", bundle)
    python = "{}.{}".format(*sys.version_info)
    manifest = {"commit": "abc", "python": python, "requirements": ["solver>=2"]}
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    checkout = {
        "bayesops/__init__.py": "",
        "bayesops/__main__.py": "print('a good card')",
        "benchmarks/__init__.py": "",
        "benchmarks/gpu.py": "import sys; sys.stdin.read(); print('###', sys.argv[-1])",
        "pytest.py": "print('=== 3 passed ===')",
    }
    archives = {
        "checkout": checkout,
        "pycuda": {"lib/a": "", "pycuda/__init__.py": "", "pycuda/driver.py": ""},
        "packages": package("solver", "1"),
    }
    for name, files in archives.items():
        build.pack(bundle / f"{name}.tar.xz", write(tmp_path / name, files))

    def run_bundle(*arguments, **variables):
        environment = {"PATH": os.defpath, "PYTHON": sys.executable, "TMPDIR": str(tmp_path)}
        return subprocess.run(
            [bundle / "run", *arguments],
            cwd=tmp_path,
            env=environment | variables,
            capture_output=True,
            text=True,
        )

    return run_bundle


def test_without_arguments_it_does_the_core_and_ends_with_the_table(run, tmp_path):
    process = run(OUT="out")
    files = sorted((tmp_path / "out").iterdir(), key=lambda file: file.stat().st_mtime_ns)
    written = files[-1].read_text()
    assert files[-1].name == "table.md"
    assert process.stdout.strip().endswith(written.strip())
    assert re.search(r"\| tests \| passed \| \d+ \| 3 passed \|", written)
    assert re.findall("### (.*)", written) == [
        "mixture",
        "responses",
        "factorisation",
        "deconvolution",
    ]
    assert "solver 1 is too old: bayesops needs >=2." in written
    assert process.returncode == 1


def test_one_stage_can_pass_whatever_the_versions(run, tmp_path):
    assert run("--ignore-versions", "doctor", "mine").returncode == 0
    assert "a good card" in (tmp_path / "mine" / "doctor.txt").read_text()


def test_the_manual_lists_every_stage():
    manual = (contents.ROOT / "docs" / "gpu-node.md").read_text()
    assert [name for name in STAGES if f"| `{name}` |" not in manual] == []
