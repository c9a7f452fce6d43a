"""The report goes on past a failure, keeps to its time, and calls nothing a success without a GPU."""

import json

import pytest

from benchmarks import gpu_parts, gpu_report
from moe_lightning.kernels import backends


@pytest.fixture
def report(monkeypatch, tmp_path):
    """`report(gpus, programs, *flags)`: the exit status and the file, with a program for each part."""

    def run(gpus, programs, *flags):
        programs = {"machine": f"say(gpus={gpus}, fault=None)", **programs}

        def command(name, findings, *_):
            say = f"say = lambda **it: print(json.dumps(it), file=open({str(findings)!r}, 'a'), flush=True)"
            return ["-c", f"import json, os, signal; {say}; {programs[name]}"]

        monkeypatch.setattr(gpu_report, "command", command)
        output = tmp_path / "report.json"
        status = gpu_report.main([*flags, f"--output={output}", "--parts", *list(programs)[1:]])
        return status, json.loads(output.read_text())

    return run


@pytest.mark.parametrize("gpus, status", [(["H100"], "ok"), ([], "no GPU")])
def test_every_part_is_reported_in_the_order_of_importance(report, gpus, status):
    programs = {
        "tests": "print('1 failed'); exit(1)",
        "bench": "say(offline=os.environ['HF_HUB_OFFLINE'])",
        "reference": "say(ok=True); say(ok=False)",
    }
    exit_status, parts = report(gpus, programs, "--small")
    assert exit_status == 1
    assert list(parts) == ["machine", "reference", "bench", "tests"]
    assert (parts["tests"]["status"], parts["tests"]["log"]) == ("failed", ["1 failed"])
    assert (parts["bench"]["status"], parts["bench"]["findings"]) == (status, [{"offline": "1"}])
    assert parts["reference"]["status"] == "failed"


def test_parts_that_run_one_by_one_share_a_file_only_on_one_machine(report):
    assert report(["H100"], {"bench": "say()"})[0] == 0
    assert list(report(["H100"], {"recipe": "say()"})[1]) == ["machine", "bench", "recipe"]
    assert list(report(["T4"], {"recipe": "say()"})[1]) == ["machine", "recipe"]


def test_without_a_gpu_the_full_report_ends_at_once(report):
    status, parts = report([], {"bench": "say()"})
    assert (status, list(parts)) == (1, ["machine"])


def test_a_part_that_hangs_is_ended():
    assert gpu_report.run_process(["-c", "import signal; signal.pause()"], 0.1)[0] == "out of time"


def test_it_ends_within_25_minutes_and_one_part_within_ten_even_if_every_part_hangs():
    names = list(gpu_report.SET_ASIDE)
    assert ["machine", *names] == list(gpu_parts.PARTS)
    elapsed = gpu_report.MACHINE_SECONDS
    assert elapsed + gpu_report.time_limit([], elapsed) < 10 * 60
    for index, name in enumerate(names):
        limit = gpu_report.time_limit(names[index + 1 :], elapsed)
        assert limit >= gpu_report.SET_ASIDE[name]
        elapsed += limit
    assert elapsed < 25 * 60


def test_the_comparison_with_the_reference_passes_right_back_ends_and_finds_a_wrong_one(
    monkeypatch, tmp_path
):
    plain = backends.KERNELS["grouped_mm"]
    monkeypatch.setitem(backends.KERNELS, "grouped_mm", lambda *arguments: 0.9 * plain(*arguments))
    findings = [each for each in gpu_parts.reference(gpu_parts.Options(tmp_path, 60, True)) if "ok" in each]
    assert len(findings) >= 12
    for finding in findings:
        assert finding["ok"] == (finding["backend"] != "grouped_mm"), finding


@pytest.mark.slow
def test_the_whole_report_runs_at_a_tiny_size(small_corpus, tmp_path):
    output = tmp_path / "report.json"
    gpu_report.main(["--small", f"--output={output}", f"--data.source={small_corpus}"])
    parts = json.loads(output.read_text())
    for name in gpu_report.SET_ASIDE:
        assert parts[name]["status"] in ("ok", "no GPU"), parts[name]
    assert [each["optimizer"] for each in parts["continued"]["findings"]] == ["muon", "adamw"]
    assert parts["bench"]["findings"][0]["speed_over_transformers"] > 0
    assert len(parts["compare"]["findings"][0]["arms"]) == 3
