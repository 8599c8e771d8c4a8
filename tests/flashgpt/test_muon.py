import copy

import pytest
import torch

from flashgpt.training.loop import run_steps
from flashgpt.training.muon import orthogonalize


@pytest.mark.parametrize("shape", [(3, 16, 64), (3, 64, 16)])
def test_singular_values_come_near_to_one(shape):
    values = torch.linalg.svdvals(
        orthogonalize(torch.randn(shape) * torch.tensor([1e-4, 1, 1e4])[:, None, None]).float()
    )
    assert 0.6 < values.min() <= values.max() < 1.25


def test_the_updates_are_those_of_pytorchs_muon_and_adamw(make_trainer):
    trainer = make_trainer(
        "optimizer=muon", "optimizer.clip=0.5", "optimizer.warmup_steps=0", "optimizer.final_lr_ratio=1"
    )
    model, initial = copy.deepcopy(trainer.model), copy.deepcopy(trainer.model.state_dict())
    matrices = {name: w for name, w in model.named_parameters() if name.startswith("blocks.") and w.ndim == 2}
    others = [
        {"params": [weight], "weight_decay": 0 if "norm" in name else 0.1}
        for name, weight in model.named_parameters()
        if name not in matrices
    ]
    optimizers = torch.optim.Muon(matrices.values(), lr=0.02), torch.optim.AdamW(others, lr=3e-3, betas=(0.9, 0.95))
    for record in run_steps(trainer):
        model.zero_grad()
        (model(*trainer.batch(record.step).parts[0]) / trainer.tokens_per_step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
    for name, weight in trainer.model.state_dict().items():
        moved = model.state_dict()[name] - initial[name]
        assert (weight - initial[name] - moved).norm() < 0.05 * moved.norm(), name  # both iterate in bf16


def test_a_step_that_overflows_in_fp16_changes_nothing(make_trainer):
    trainer = make_trainer("optimizer=muon", "train.precision=fp16")
    trainer.step(trainer.batch(1), lr=1e-3)
    trainer.scaler.update(new_scale=1e30)
    before = copy.deepcopy([trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]])
    _, norm = trainer.step(trainer.batch(2), lr=1e-3)
    assert not norm.isfinite()
    after = [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_muon_is_refused_with_fsdp_and_in_the_middle_of_a_run(train, quick, command, refused):
    assert "whole matrices" in refused(quick("train", "optimizer=muon", "train.parallel=fsdp"))
    train("train.stop_at=1", "out_dir=run")
    assert "another optimizer" in refused(command("train", "resume=run", "optimizer=muon"))
