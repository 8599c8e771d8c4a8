import copy
import io
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from rich.console import Console

from flashgpt.config.compose import compose
from flashgpt.config.schema import OptimizerConfig
from flashgpt.data.batches import Batch, MicroBatch
from flashgpt.data.corpus import load_corpus
from flashgpt.hardware import Hardware
from flashgpt.model import NO_TARGET
from flashgpt.table import Table
from flashgpt.terminal import make_console, printable
from flashgpt.training.loop import StepRecord, run_steps
from flashgpt.training.optimizer import learning_rate
from flashgpt.training.progress import show_progress
from flashgpt.training.trainer import Trainer

OPTIMIZER = OptimizerConfig(lr=1.0, final_lr_ratio=0.1, warmup_steps=4, beta1=0.9, beta2=0.95, weight_decay=0, clip=1)


def test_the_rate_warms_up_then_decays_to_its_floor():
    rates = [learning_rate(step, 24, OPTIMIZER) for step in range(1, 25)]
    assert rates[:4] == [0.25, 0.5, 0.75, 1.0]
    assert all(earlier > later for earlier, later in pairwise(rates[3:]))
    assert (rates[13], rates[-1]) == pytest.approx((0.55, 0.1))


@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (1, 1), (2, 100), (5, 5)])
def test_the_rate_stays_in_range_in_very_short_runs(steps, warmup):
    config = replace(OPTIMIZER, warmup_steps=warmup)
    assert all(0 < learning_rate(step, steps, config) <= 1 for step in range(1, steps + 1))


def test_the_loop_equals_a_textbook_loop(make_trainer):
    trainer = make_trainer("optimizer.clip=0.5", "optimizer.warmup_steps=2", "train.log_every=4", "train.eval_every=3")
    model = copy.deepcopy(trainer.model)
    groups = [
        {"params": [weight], "weight_decay": 0 if "norm" in name else 0.1} for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    records = list(run_steps(trainer))
    assert [record.step for record in records] == [1, 2, 3, 4, 5, 6]
    assert [record.step for record in records if record.val_loss] == [3, 6]
    for record in records:
        optimizer.zero_grad()
        loss = model(*trainer.batch(record.step).parts[0]) / trainer.tokens_per_step
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = record.lr
        optimizer.step()
        assert (record.loss, record.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("switch", ["train.micro_batch_size=1", "train.micro_batch_size=3"])
def test_accumulation_changes_neither_the_updates_nor_their_number(make_trainer, switch):
    whole, parts = (make_trainer("train.batch_size=8", "train.steps=2", *extra) for extra in ([], [switch]))
    for one, other in zip(run_steps(whole), run_steps(parts), strict=True):
        assert other.lr == one.lr > 0
        assert (other.loss, other.grad_norm, other.val_loss) == pytest.approx((one.loss, one.grad_norm, one.val_loss))
    assert {float(state["step"]) for state in parts.optimizer.state.values()} == {2}
    torch.testing.assert_close(parts.model.state_dict(), whole.model.state_dict())


def test_parts_with_unequal_token_counts_give_the_update_of_the_whole(make_trainer):
    tokens, targets = torch.randint(256, (2, 6, 10))
    targets[torch.arange(10) > torch.arange(6)[:, None]] = NO_TARGET
    moments = []
    for rows in (6, 1):
        trainer = make_trainer()
        parts = [MicroBatch(*pair) for pair in zip(tokens.split(rows), targets.split(rows), strict=True)]
        result = trainer.step(Batch(parts, targets=21), lr=1e-3)
        moments.append([result, *(state["exp_avg"] for state in trainer.optimizer.state.values())])
    torch.testing.assert_close(*moments, rtol=1e-5, atol=1e-8)


def test_the_shakespeare_experiment_is_nanogpts_recipe(make_trainer):
    Path("text").write_text("".join(map(chr, range(32, 32 + 65))) * 50)
    config = compose("train", ["experiment=shakespeare", "device=cpu", "data.path=text"])
    trainer = Trainer(config, load_corpus(config.data, config.context))
    decayed, others = ([weight.numel() for weight in group["params"]] for group in trainer.optimizer.param_groups)
    # nanoGPT reports 26 decayed tensors of 10,740,096 weights and 13 others of 4,992. The separator adds a row.
    assert (len(decayed), sum(decayed), len(others), sum(others)) == (26, 10_740_096 + 384, 13, 4992)
    assert [(group["weight_decay"], group["betas"]) for group in trainer.optimizer.param_groups] == [
        (0.1, (0.9, 0.99)),
        (0, (0.9, 0.99)),
    ]
    assert [learning_rate(step, config.train.steps, config.optimizer) for step in (100, 5000)] == [1e-3, 1e-4]
    assert (config.model.dropout, config.model.attention_dropout, config.model.activation) == (0.2, 0.2, "gelu")
    assert (trainer.tokens_per_step, config.data.document_mask) == (64 * 256, False)


def test_validating_does_not_disturb_training_with_dropout(make_trainer):
    often, once = (
        [record.loss for record in run_steps(make_trainer("model.dropout=0.2", f"train.eval_every={every}"))]
        for every in (1, 99)
    )
    assert often == once


def test_validation_loss_is_a_mean_over_tokens_not_batches(make_trainer):
    losses = [
        make_trainer(
            "data.validation_fraction=0.0001", "train.eval_windows=99", f"train.batch_size={size}"
        ).validation_loss()
        for size in (1, 9, 99)
    ]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32_with_fp32_weights(make_trainer, precision):
    trainer = make_trainer(f"train.precision={precision}")
    mixed, exact = list(run_steps(trainer))[-1], list(run_steps(make_trainer()))[-1]
    assert mixed.loss != exact.loss
    assert (mixed.loss, mixed.grad_norm) == pytest.approx((exact.loss, exact.grad_norm), rel=0.02)
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}


def test_speed_leaves_out_the_first_step_and_validation(make_trainer, monkeypatch):
    trainer = make_trainer("train.log_every=2", "train.eval_every=3")
    elapsed = []
    step_seconds = iter([50, 2, 2, 2, 2, 2])
    monkeypatch.setattr(Hardware, "clock", lambda _: sum(elapsed))
    monkeypatch.setattr(trainer, "step", lambda *_: elapsed.append(next(step_seconds)) or torch.ones(2))
    monkeypatch.setattr(trainer, "validation_loss", lambda: elapsed.append(30) or 1.0)
    records = list(run_steps(trainer, peak_flops=128 * trainer.model.flops_per_token(32)))
    assert [(record.tokens_per_second, record.mfu) for record in records] == [(None, None)] + [(32, 0.25)] * 5


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_only_in_a_terminal(terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=terminal, width=120)
    records = [StepRecord(4, 2.5, 0.1, 1.0, 2000.0, None, 3 * 2**30, None)]
    assert list(show_progress(records, console, steps=10, tokens_per_step=30_000)) == records
    shown = console.file.getvalue()
    assert "step  4/10  loss 2.5000  2.0k tokens/s  0:01:30 left  3.0 GiB" in shown
    assert ("\x1b" in shown) == terminal


def test_a_sample_cannot_drive_the_terminal():
    assert printable("é\t\x1b[2J\r\x9b\n") == "é\t\\x1b[2J\\x0d\\x9b\n"


def test_nor_can_a_name_in_a_line_or_in_a_table(capsys):
    name, console = "[b]\x1b[2J", make_console()
    console.print(name)
    Table(name, [name], [[name]], name).print(console)
    assert capsys.readouterr().out.count("[b]\\x1b[2J") == 5
