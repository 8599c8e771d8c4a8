import itertools
import math
import re
import shutil
from pathlib import Path

import pytest
import torch

from flashgpt import UnsupportedError, attention, attention_kernel
from flashgpt.comparison.curves import copy_weights
from flashgpt.comparison.parity import YARDSTICK_BATCHES, check_parity, reference_batch_shape
from flashgpt.comparison.scaling import Outcome, measure_scaling
from flashgpt.config.compose import compose
from flashgpt.data.corpus import load_corpus
from flashgpt.kernels.adapters.fused_qkv import split_heads
from flashgpt.model import layers
from flashgpt.training.trainer import Trainer

IN_PYTORCH = "compare.backends=[naive,tiled,sdpa]"
NO_SCALING = "compare.contexts=[]"


def wrong_dk(q, k, v, **options):
    """The right output, and a gradient of the keys that is 10% too large."""
    return attention(q, k + 0.1 * (k - k.detach()), v, **options)


def leaking_mask(q, k, v, **options):
    return attention(q, k, v, **options | {"causal": False, "window": (None, 1)})


def nan_dv(q, k, v, **options):
    if v.requires_grad:
        v.register_hook(lambda gradient: gradient * math.nan)
    return attention(q, k, v, **options)


@pytest.fixture
def replace_backend(monkeypatch):
    def replace(backend, stand_in):
        def dispatch(qkv, key_heads, **options):
            return (stand_in if options["backend"] == backend else attention)(*split_heads(qkv, key_heads), **options)

        monkeypatch.setattr(layers, "fused_attention", dispatch)

    return replace


def out_of_memory_beyond(context):
    def limited(q, k, v, **options):
        if options.get("max_seqlen_q", q.shape[2]) > context:
            raise torch.OutOfMemoryError
        return attention(q, k, v, **options)

    return limited


def test_the_default_preset_passes_with_close_curves_and_a_whole_report(command, read_report):
    result = command("compare", "device=cpu", IN_PYTORCH, "compare.contexts=[32,64]", "out_dir=out")
    assert (result.status, result.err) == (0, "")
    assert "PASS: naive, tiled and sdpa train the same model" in result.out

    report = read_report("out")
    assert [len(curve["losses"]) for curve in report["curves"]] == [100] * 3
    assert all(curve["early_gap"] <= 1e-3 < report["seed_gap"] for curve in report["curves"])
    assert {(check["backend"], check["weights"]) for check in report["parity"]} == {
        (backend, weights) for backend in ("naive", "tiled", "sdpa") for weights in ("initial", "trained")
    }
    assert all(0 < error["error"] <= 1e-4 for check in report["parity"] for error in check["errors"])
    config = compose("train", ["device=cpu"])
    parameters = dict(Trainer(config, load_corpus(config.data, 1)).model.named_parameters())
    assert {error["parameter"].split("[")[0] for error in report["parity"][0]["errors"]} == set(parameters)

    pictures = {path.name for path in Path("out").glob("*.png")}
    assert pictures == {"comparison.png", "loss.png", "parity.png", "scaling.png"}
    assert re.findall(r'(?:src|href)="(.{14})', Path("out/report.html").read_text()) == ["data:image/png"] * 3
    media = [path.suffix for path in Path("out/wandb").glob("offline-run-*/files/media/*/*")]
    assert sorted(media) == [".json"] * 4 + [".png"] * 3


@pytest.mark.parametrize(
    ("fault", "parameter"),
    [(wrong_dk, r"attention\.qkv\.weight\[k\]"), (leaking_mask, r"attention\.qkv\.weight"), (nan_dv, "embedding")],
)
def test_a_faulty_backend_fails_by_the_name_of_a_parameter(quick, replace_backend, read_report, fault, parameter):
    replace_backend("tiled", fault)
    result = quick("compare", IN_PYTORCH, NO_SCALING, "out_dir=out")
    assert result.status == 1
    assert re.search(rf"tiled: the gradient of \S*{parameter}", result.out)
    report = read_report("out")
    assert not report["passed"]
    assert {check["backend"] for check in report["parity"] if not check["passed"]} == {"tiled"}
    assert "FAIL" in Path("out/report.html").read_text()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("fault", [attention, wrong_dk, leaking_mask])
def test_the_16_bit_limit_passes_rounding_and_catches_faults(replace_backend, fault, precision):
    replace_backend("tiled", fault)
    config = compose("compare", ["device=cpu", f"train.precision={precision}", "model.width=32", "model.context=32"])
    corpus = load_corpus(config.data, config.model.context)
    checks = check_parity(config, corpus, ["tiled"], copy_weights(Trainer(config, corpus)), "initial")
    correct = fault is attention
    assert {check.precision: check.passed for check in checks} == {"fp32": correct, precision: correct}


@pytest.mark.parametrize("unlucky", [0, YARDSTICK_BATCHES - 1])
@pytest.mark.parametrize(("error", "passes"), [(0.02, True), (0.3, False)])
def test_one_batch_with_a_few_times_the_usual_rounding_passes_and_a_wrong_one_fails(
    replace_backend, unlucky, error, passes
):
    calls = itertools.count()

    def off_on_one_batch(q, k, v, **options):
        if q.dtype == torch.bfloat16 and next(calls) == unlucky:
            k = k + error * (k - k.detach())
        return attention(q, k, v, **options)

    replace_backend("tiled", off_on_one_batch)
    sizes = ["model.width=32", "model.context=32", "model.layers=1"]
    config = compose("compare", ["device=cpu", "train.precision=bf16", *sizes])
    corpus = load_corpus(config.data, config.context)
    _, check = check_parity(config, corpus, ["tiled"], copy_weights(Trainer(config, corpus)), "initial")
    assert check.passed == passes


def test_a_curve_that_strays_fails_even_with_right_gradients(quick, monkeypatch, read_report):
    step = Trainer.step

    def stalls_with_tiled(trainer, batch, lr):
        return step(trainer, batch, 0.0 if trainer.config.attention.backend == "tiled" else lr)

    monkeypatch.setattr(Trainer, "step", stalls_with_tiled)
    assert quick("compare", "attention=tiled", NO_SCALING, "train.steps=30", "out_dir=out").status == 1
    (failure,) = read_report("out")["failures"]
    assert failure.startswith("tiled: its loss is")


def test_running_out_of_memory_is_a_point_and_not_a_crash(quick, replace_backend, read_report):
    replace_backend("naive", out_of_memory_beyond(32))
    result = quick("compare", "attention=tiled", "compare.contexts=[32,64]", "out_dir=out")
    assert result.status == 0
    assert re.search(r"1 x 64 +out of memory +[\d.]+ ms", result.out)
    outcomes = [point["outcome"] for point in read_report("out")["scaling"]]
    assert outcomes == ["measured", "out of memory", "measured", "measured"]


def test_a_backend_too_large_to_train_leaves_the_others_to_compare(quick, replace_backend, read_report):
    replace_backend("naive", out_of_memory_beyond(16))
    result = quick("compare", IN_PYTORCH, NO_SCALING, "compare.parity_gib=0.00003", "out_dir=out")
    assert "naive skipped: out of memory" in result.out
    assert "PASS: tiled and sdpa" in result.out
    assert read_report("out")["parity"][0]["batch_shape"] == [1, 15]


def test_an_unsupported_backend_is_skipped_with_its_reason_as_text(quick, monkeypatch):
    def refuse_sdpa(q, k, v, **options):
        if options["backend"] == "sdpa":
            raise UnsupportedError("no <b>[softcap]</b>")
        return attention_kernel(q, k, v, **options)

    monkeypatch.setattr(layers, "attention_kernel", refuse_sdpa)
    result = quick("compare", IN_PYTORCH, NO_SCALING, "out_dir=out")
    assert result.status == 0
    assert "sdpa skipped: no <b>[softcap]</b>" in result.out
    assert "sdpa skipped: no &lt;b&gt;[softcap]&lt;/b&gt;" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("options", "skipped"),
    [
        (["model=llama_tiny", "model.window=5", "model.alibi=true", "model.bias=true"], set()),
        (["model.softcap=0.5"], {"sdpa"}),
        (["model.sinks=true"], {"sdpa"}),
        (["model.attention_dropout=0.3", "model.dropout=0.1"], {"sdpa"}),
    ],
)
def test_every_attention_option_is_compared(quick, read_report, options, skipped):
    result = quick("compare", IN_PYTORCH, NO_SCALING, "train.precision=bf16", "out_dir=out", *options)
    assert result.status == 0, result.out + result.err
    assert set(read_report("out")["skipped"]) == skipped


def test_parity_catches_a_backend_that_forgets_attention_dropout(replace_backend):
    replace_backend("tiled", lambda q, k, v, **options: attention(q, k, v, **options | {"dropout": 0.0}))
    config = compose("compare", ["device=cpu", "model.width=32", "model.context=32", "model.attention_dropout=0.1"])
    corpus = load_corpus(config.data, config.context)
    checks = check_parity(config, corpus, ["naive", "tiled"], copy_weights(Trainer(config, corpus)), "initial")
    assert [check.passed for check in checks] == [True, False]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter runs only where there is no GPU")
def test_the_interpreter_is_checked_but_never_timed(quick, read_report):
    pytest.importorskip("triton")
    options = ["train.steps=2", "train.eval_windows=1", "compare.contexts=[32]", "out_dir=out"]
    result = quick("compare", "attention=triton", *options)
    assert result.status == 0
    assert "interpreter: not timed" in result.out
    report = read_report("out")
    assert (report["curves"][1]["kernel"], report["curves"][1]["tokens_per_second"]) == ("triton-interpreter", None)
    assert report["scaling"][1]["step_seconds"] is None


def scaling_points(backend, *overrides):
    config = compose("compare", ["device=cpu", "model.width=32", "compare.contexts=[256,1024]", *overrides])
    return list(measure_scaling(config, load_corpus(config.data, 1), backend, backend))


def test_memory_grows_with_context_for_naive_and_not_for_tiled():
    naive, tiled = (
        [point.peak_memory_bytes for point in scaling_points(backend, "compare.slow_step_seconds=1e6")]
        for backend in ("naive", "tiled")
    )
    one_layers_scores = 2 * 1024**2 * 4
    assert naive[1] - naive[0] > one_layers_scores > abs(tiled[1] - tiled[0])


def test_a_slow_backend_is_not_timed_at_longer_contexts():
    points = scaling_points("tiled", "compare.slow_step_seconds=1e-9")
    assert [point.outcome for point in points] == [Outcome.MEASURED, Outcome.TOO_SLOW]


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [(["device=cpu"], (2, 128)), (["device=cuda"], (14, 512)), (["experiment=long_context"], (1, 1930))],
)
def test_the_reference_batch_shrinks_to_its_budget(overrides, shape):
    assert reference_batch_shape(compose("compare", overrides)) == shape


def test_finished_runs_are_overlaid(quick, read_metrics, read_report):
    quick("train", "out_dir=_a $\\x$")
    quick("train", "out_dir=été <b>", "seed=1", "train.steps=4")
    assert quick("compare", "runs=['_a $\\x$','été <b>']", "out_dir=out").status == 0
    for name, history in read_report("out")["runs"].items():
        assert history["losses"] == [record["loss"] for record in read_metrics(name)]
    assert "été &lt;b&gt;" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("runs", ["whole,late", "late,whole"])
def test_overlaid_runs_are_compared_at_the_same_steps(train, command, runs):
    train("out_dir=whole", "train.checkpoint_every=3")
    shutil.copytree("whole/checkpoints/step-000003", "lone")
    assert command("train", "resume=lone", "out_dir=late").status == 0
    result = command("compare", f"runs=[{runs}]", "wandb.mode=disabled")
    assert re.search(r"0\.0e\+00 +0\.0e\+00", result.out), result.out


@pytest.mark.filterwarnings("error::UserWarning")
def test_runs_with_no_step_in_common_have_no_gap(command):
    for name, step in (("early", 1), ("late", 5)):
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text(f'{{"step": {step}, "loss": {step}}}\n')
    result = command("compare", "runs=[early,late]", "wandb.mode=disabled")
    assert re.search(r"^late +1 +5\.0000 *$", result.out, re.MULTILINE), result.out


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("compare.backends=[naive]", "needs two backends"),
        ("compare.backends=[naive,flash]", "compare.backends must be one of"),
        ("compare.contexts=[0]", "compare.contexts must be at least 1"),
        ("model.width=514", "256"),
        ("runs=[a,b]", "'a' is not a run"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(quick, override, cause):
    result = quick("compare", override)
    assert result.status == 2
    assert cause in result.err
    assert result.err.count("\n") == 1
    assert not list(Path().iterdir())
