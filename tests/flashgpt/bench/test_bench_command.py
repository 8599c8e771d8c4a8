"""`flashgpt bench` from the command line, its workers and its reports."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from flashgpt.bench import command as bench_command
from flashgpt.bench import tables
from flashgpt.bench.case import BOTH, FORWARD, OURS
from flashgpt.bench.results import Report, Result, Row, Status
from flashgpt.bench.runner import Runner
from flashgpt.bench.worker import OUT_OF_MEMORY, Failure, Worker
from flashgpt.hardware import Hardware

ROOT = Path(__file__).parents[3]
SMALL = ["bench", "device=cpu", "shapes=[1x2x32x8,1x2x512x8]", "rounds=2", "out_dir=out"]


@pytest.fixture
def local_workers(monkeypatch):
    """Runs workers in this process and draws nothing. Returns a function that installs a hook before each call."""
    hooks = []

    class LocalWorker(Worker):
        def call(self, method, *args):
            for hook in hooks:
                hook(method, *args)
            self.running = self.running or Runner(self.hardware)
            return self.running.loaded.clear() if method is Runner.release else method(self.running, *args)

        def close(self):
            pass

    monkeypatch.setattr(bench_command, "Worker", LocalWorker)
    monkeypatch.setattr(bench_command.charts, "draw_all", lambda *_: None)
    return hooks.append


def test_a_whole_run_needs_no_wandb(tmp_path, read_report):
    (tmp_path / "wandb.py").write_text("raise ImportError")
    script = "import sys; from flashgpt.cli import main; sys.exit(main())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), *sys.path])}
    arguments = [sys.executable, "-c", script, *SMALL, "options.softcap=30"]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "sdpa, unsupported on custom 1x2x32x8; custom 1x2x512x8: has no option for softcap" in done.stdout
    files = {"config.yaml", "report.json", "report.md", "speed.png", "throughput.png", "memory.png"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == files
    results = read_report("out")["rows"][1]["results"]
    assert results[OURS]["kernel"] == "tiled"
    assert results[OURS]["passes"].keys() == {FORWARD, BOTH}
    assert results["naive"]["passes"][FORWARD]["peak_mib"] >= 2  # its matrix of scores


def test_filters_redrawing_and_never_overwriting(command, local_workers, read_report):
    assert command(*SMALL, "cases=x(32|33)x", "peers=[naive]").status == 0
    report = read_report("out")
    assert [(row["name"], list(row["results"])) for row in report["rows"]] == [("custom 1x2x32x8", [OURS, "naive"])]
    assert "never overwrites" in command(*SMALL).err
    assert command("bench", "redraw=out", "out_dir=again").status == 0
    assert read_report("again") == read_report("out") == report


def test_implementations_take_turns(command, local_workers):
    turns = []
    local_workers(lambda method, *args: method is Runner.take_turn and turns.append(args[0]))
    command(*SMALL, "cases=x32x")
    assert [sorted(turns[start : start + 3]) for start in range(0, 12, 3)] == [[OURS, "naive", "sdpa"]] * 4


@pytest.mark.parametrize(("culprit", "status"), [("naive", 0), (OURS, 1)])
def test_a_wrong_result_is_not_timed_and_loses_no_other(command, local_workers, read_report, culprit, status):
    def fail(method, *args):
        if method is Runner.check and args[1] == culprit:
            raise Failure(Status.WRONG, "dq is off")

    local_workers(fail)
    assert command(*SMALL, "cases=x32x").status == status
    for name, result in read_report("out")["rows"][0]["results"].items():
        assert bool(result["passes"]) == (name != culprit)


def test_a_peer_with_no_backward_pass_keeps_its_forward_pass(command, local_workers, read_report):
    def fail(method, *args):
        if method is Runner.check and args[1] == "sdpa" and args[0].options.backward:
            raise Failure(Status.FAILED, "no kernel")

    local_workers(fail)
    assert "sdpa, failed on custom 1x2x32x8: backward pass: no kernel" in command(*SMALL, "cases=x32x").out
    assert list(read_report("out")["rows"][0]["results"]["sdpa"]["passes"]) == [FORWARD]


def test_running_out_of_shared_memory_gets_a_second_try(command, local_workers):
    failures = [Failure(Status.FAILED, OUT_OF_MEMORY)]

    def fail_once(method, *args):
        if failures:
            raise failures.pop()

    local_workers(fail_once)
    assert command(*SMALL, "cases=x32x", "peers=[]", "workers=2").status == 0


def test_an_interrupted_run_keeps_its_finished_cases(command, local_workers, tmp_path):
    def interrupt(method, *args):
        if method is Runner.load and "512" in args[0].name:
            assert len(json.loads((tmp_path / "out/report.json").read_text())["rows"]) == 1
            raise KeyboardInterrupt

    local_workers(interrupt)
    assert command(*SMALL).status == 130
    assert "stopped after 1 of 2 cases" in (tmp_path / "out/report.md").read_text()


def test_a_worker_that_hangs_or_dies_is_replaced():
    worker = Worker(Hardware.select("cpu", "auto"), timeout_seconds=0.01)  # too short even to start
    try:
        with pytest.raises(Failure, match="no answer"):
            worker.call(Runner.loaded_names)
        worker.timeout_seconds = 120
        with pytest.raises(Failure, match="KeyError"):
            worker.call(Runner.take_turn, "absent", FORWARD, 1)
        assert worker.call(Runner.loaded_names) == []
        worker.running[0].kill()
        with pytest.raises(Failure, match="died"):
            worker.call(Runner.loaded_names)
        assert worker.running is None
    finally:
        worker.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shapes=[4x16x64]"], "four sizes"),
        (["shapes=[[1,2,3,4]]"], "four sizes"),
        (["cases=("], "not a regular expression"),
        (["cases=nothing"], "matches no name"),
        (["peers=[cudnn]"], "peers must be among sdpa, naive"),
        (["options.causal=false"], "add shapes="),
        (["shapes=[1x4x8x8]", "options.kv_heads=3"], "does not divide"),
        (["shapes=[1x4x8x8]", "options.documents=[3,4]"], "length 7"),
        (["shapes=[1x4x8x8]", "options.window=[3]"], "[back,ahead]"),
        (["shapes=[1x4x8x8]", "operator=qk_scores"], "only on a GPU"),
        (["rounds=0"], "rounds must be at least 1"),
        (["redraw=absent"], "holds no report.json"),
        (["attention=naive"], "attention"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, tmp_path, arguments, message):
    status, _, err = command("bench", "device=cpu", *arguments)
    assert (status, err.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert message in err


def test_markdown_has_geometric_means_and_keeps_text_as_text():
    def row(name, **times):
        results = {peer: Result(passes={FORWARD: {"ms": ms}}) for peer, ms in times.items()}
        results["flex"] = Result(Status.FAILED, "a | <b>\x1b")
        return Row(name, "attention", [1, 1, 1, 1], {"deterministic": False}, "TFLOP/s", {FORWARD: 1}, results)

    rows = [row("dense a", flashgpt=1, fa4=8, cudnn=9), row("dense b", flashgpt=2, fa4=4, cudnn=1)]
    text = tables.render_markdown(Report("GPU", True, {}, 2, rows))
    assert "| dense | forward | 2 of 2 | 2.00x | 2.12x | 4.00x | 0.50x |" in text
    assert r"a \| \<b\>\\x1b" in text
