import gc

import pytest
import torch

from flashgpt.comparison.scaling import Outcome, measure_scaling
from flashgpt.config.compose import compose
from flashgpt.data.corpus import load_corpus

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_a_step_never_waits_for_the_gpu(make_trainer, backend):
    trainer = make_trainer("device=cuda", f"attention={backend}", "model.width=384", "model.context=512")
    trainer.step(trainer.batches.train(1), lr=1e-4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = trainer.step(trainer.batches.train(2), lr=1e-4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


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
