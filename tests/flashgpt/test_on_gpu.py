import gc
import json
from pathlib import Path

import pytest
import torch

from flashgpt.comparison.scaling import Outcome, measure_scaling
from flashgpt.config.compose import compose
from flashgpt.data.corpus import load_corpus
from flashgpt.hardware import Hardware, deterministic_algorithms
from flashgpt.training.loop import run_steps

pytestmark = pytest.mark.gpu

# The default run's heads and layout, so that its compiled kernels serve again.
DEFAULT_KERNELS = ["device=cuda", "model.layers=2", "model.width=384", "model.context=512", "train.batch_size=8"]


def test_triton_trains_the_default_model_on_compiled_kernels(command, read_metrics):
    options = ["train.steps=60", "optimizer.warmup_steps=20", "sample.tokens=20", "wandb.mode=disabled", "out_dir=run"]
    result = command("train", "attention=triton", *options)
    assert result.status == 0, result.err
    kernel = "triton-hopper" if torch.cuda.get_device_capability()[0] == 9 else "triton-portable"
    assert result.out.splitlines()[0].endswith(kernel)
    first, *_, last = read_metrics("run")
    assert last["val_loss"] < first["loss"] - 1.5
    assert last["mfu"] > 0
    assert last["peak_memory_bytes"] > 16 * 10e6  # weights, gradients and two moments


def test_a_profile_shows_the_kernels_of_replayed_steps(command):
    options = ["train.steps=10", "sample.tokens=0", "wandb.mode=disabled", "profile=true", "out_dir=run"]
    result = command("train", "attention=triton", *DEFAULT_KERNELS, *options)
    assert result.status == 0, result.err
    names = [event["name"] for event in json.loads(Path("run/trace.json").read_bytes())["traceEvents"]]
    assert names.count("key_gradient_kernel") >= 2 * 5  # two layers


@pytest.mark.parametrize("options", [["attention=triton"], ["attention=sdpa", "data.document_mask=false"]])
def test_a_step_never_waits_for_the_gpu(make_trainer, options):
    trainer = make_trainer(*DEFAULT_KERNELS, *options, "train.cuda_graph=false")
    trainer.step(trainer.batch(1), lr=1e-4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = trainer.step(trainer.batch(2), lr=1e-4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        ["attention=triton", "train.micro_batch_size=4", "train.activation_checkpointing=true"],
        ["attention=naive", "optimizer=muon", "train.precision=fp16", "model.bias=true", "model.positions=rope"],
        ["attention=tiled", "model.activation=swiglu", "model.norm=rms", "model.sinks=true", "model.alibi=true"],
        ["attention=sdpa"],
    ],
    ids=lambda options: options[0],
)
def test_replayed_steps_equal_ordinary_ones(make_trainer, options):
    """Dropout, the rate and the batch all change from step to step, and so does the number of documents."""
    Path("text.jsonl").write_text("".join(json.dumps({"text": f"{n} " * (n % 300)}) + "\n" for n in range(1, 900)))
    settings = [*DEFAULT_KERNELS, *options, "data.path=text.jsonl", "model.dropout=0.1", "train.steps=12"]
    runs = []
    with deterministic_algorithms(True):
        for cuda_graph in (True, False):
            trainer, calls = make_trainer(*settings, "train.eval_every=5", f"train.cuda_graph={cuda_graph}"), []
            trainer.model.register_forward_pre_hook(lambda model, _, calls=calls: calls.append(model.training))
            runs.append(([(r.loss, r.grad_norm, r.val_loss) for r in run_steps(trainer)], sum(calls)))
    (replayed, python_calls), (ordinary, all_calls) = runs
    assert replayed == ordinary
    assert python_calls < all_calls


def test_a_deterministic_run_resumes_exactly_in_no_more_memory(quick, command, read_losses, monkeypatch):
    def peak_memory(run, *argv):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        assert run("train", *argv).status == 0
        return torch.cuda.memory_stats()["requested_bytes.all.peak"]

    monkeypatch.setattr(Hardware, "reset_peak_memory", lambda _: None)  # so that loading counts too
    options = [*DEFAULT_KERNELS, "train.deterministic=true", "model.dropout=0.1", "train.peak_tflops=1"]
    peak_memory(quick, *options, "train.stop_at=3", "out_dir=halves")
    fresh = peak_memory(quick, *options, "out_dir=whole")
    assert peak_memory(command, "resume=halves") <= fresh
    assert read_losses("halves") == read_losses("whole")


def test_ddp_and_fsdp_over_nccl_train_the_model_that_one_process_does(train, launch, finish, read_losses):
    large = ["train.batch_size=96", "train.micro_batch_size=48"]  # so that the norms are folded into the matrices
    options = [*DEFAULT_KERNELS, *large, "train.activation_checkpointing=true"]
    train(*options, "out_dir=alone")
    out = finish(launch(*options, "-m", "train.parallel=ddp,fsdp", "train.stop_at=3", "out_dir=sweep", ranks=1)).out
    assert "x 1 (ddp)" in out and "x 1 (fsdp)" in out
    finish(launch("resume=sweep/1", ranks=1))
    expected = torch.tensor(read_losses("alone"))
    for run, steps in [("sweep/0", 3), ("sweep/1", 6)]:  # bf16 gradients are added in no fixed order
        torch.testing.assert_close(torch.tensor(read_losses(run)), expected[:steps], rtol=2**-8, atol=0)


def test_the_decode_kernel_samples_what_the_definition_does(sharp_run, command):
    sharp_run("model=llama_tiny", "model.width=128", "model.context=512")
    greedy = ["sample", "run=run", "prompt=def main():", "temperature=0", "tokens=300"]
    cached, plain = command(*greedy, "device=cuda"), command(*greedy, "attention=naive", "cache=false")
    assert cached == plain
    assert len(cached.out) > len("def main():\n")


def test_eval_scores_on_the_gpu_what_it_scores_on_the_cpu(train, command):
    train(*DEFAULT_KERNELS, "out_dir=run")
    options = ["eval", "run=run", f"data.path={Path(__file__).parent}/test_c*.py", "json=true"]
    gpu, cpu = (json.loads(command(*options, f"device={device}").out) for device in ("cuda", "cpu"))
    assert gpu == pytest.approx(cpu, rel=2**-8)


def test_the_default_preset_keeps_the_curves_together_in_fp32(command, read_report):
    options = ["train.steps=100", "compare.other_seeds=1", "compare.contexts=[]", "wandb.mode=disabled", "out_dir=out"]
    result = command("compare", "attention=triton", "train.precision=fp32", *options)
    assert result.status == 0, result.out + result.err
    assert read_report("out")["curves"][1]["early_gap"] <= 1e-3


def test_really_running_out_of_memory_is_a_point_and_frees_the_gpu():
    config = compose("compare", ["compare.contexts=[262144]"])  # 1.5 TiB of scores a layer
    corpus = load_corpus(config.data, 1)
    before = torch.cuda.memory_allocated()
    (point,) = measure_scaling(config, corpus, "naive", "naive")
    assert point.outcome is Outcome.OUT_OF_MEMORY
    gc.collect()
    assert torch.cuda.memory_allocated() - before < 2**28
