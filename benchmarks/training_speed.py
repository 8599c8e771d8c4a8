"""Times train.py beside stock PyTorch on one GPU, and prints the tables of docs/speed.md."""

import argparse
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.jobs import GPU_GIB, ROOT, Job, Run, run_jobs

TRAIN, BASELINE, SAMPLING = ROOT / "train.py", ROOT / "benchmarks/baseline.py", ROOT / "benchmarks/sampling.py"
NANOGPT_LOSS = 1.4697
SEEDS = (0, 1, 2)
CHARACTERS_A_STEP = 64 * 256
WORKS = {"gpt2": "GPT-2 124M, 32 x 1,024", "gpt2_long": "GPT-2 124M, 4 x 8,192", "small": "Shakespeare, 64 x 256"}


def training_jobs(shakespeare: Path, book: Path, tokenizer: str) -> dict[str, Job]:
    on_book = ["attention=triton", f"data.path={book}"]
    gpt2 = [*on_book, "model=gpt2", "model.bias=false", f"data.tokenizer={tokenizer}", "data.document_mask=false"]
    gpt2_long = [*gpt2, "model.context=8192", "train.batch_size=4", "train.log_every=5"]
    longest = [*gpt2, "model.context=131072", "train.batch_size=1", "train.log_every=1", "data.validation_fraction=0.2"]
    recipe = ["attention=triton", "experiment=shakespeare", f"data.path={shakespeare}"]
    fast = ["attention=triton", "experiment=shakespeare_fast", f"data.path={shakespeare}"]
    long_context = ["experiment=long_context", f"data.path={book}", "data.document_mask=false", "train.log_every=1"]
    often = "train.eval_every=50"
    return {
        "small_baseline": Job(BASELINE, [*recipe, often], steps=2000, gib=3, settling=55),
        "small": Job(TRAIN, recipe, steps=750, gib=3, settling=55),
        "small_seed": Job(TRAIN, [*recipe, "seed=1"], steps=750, gib=3, settling=55),
        **{f"fast_{seed}": Job(TRAIN, [*fast, f"seed={seed}"], steps=600, gib=3, settling=55) for seed in SEEDS},
        "book_baseline": Job(BASELINE, [*on_book, "experiment=shakespeare", often], steps=1750, gib=3, settling=55),
        "book": Job(TRAIN, [*on_book, "experiment=shakespeare_fast"], steps=600, gib=3, settling=55),
        "sampling_baseline": Job(SAMPLING, ["transformers"], steps=4, gib=2, settling=1),
        "sampling": Job(SAMPLING, ["flashgpt"], steps=8, gib=2, settling=1),
        "triton": Job(TRAIN, [*long_context, "attention=triton"], steps=200, gib=3),
        "gpt2_baseline": Job(BASELINE, gpt2, steps=60, gib=18),
        "gpt2": Job(TRAIN, gpt2, steps=60, gib=11),
        "gpt2_long_baseline": Job(BASELINE, gpt2_long, steps=30, gib=18, settling=10),
        "gpt2_long": Job(TRAIN, gpt2_long, steps=30, gib=11, settling=10),
        "gpt2_seed": Job(TRAIN, [*gpt2, "seed=1"], steps=60, gib=11),
        "naive": Job(TRAIN, [*long_context, "attention=naive"], steps=9, gib=34, settling=4),
        # Alone, because the steps that it has queued would run on for seconds while it is suspended.
        "longest": Job(TRAIN, longest, steps=3, gib=GPU_GIB, settling=1),
    }


def time_start(folder: Path, name: str) -> Run:
    """Alone on the machine. The first call finds the caches of kernels and tokens empty, and the second full."""
    caches = {"TRITON_CACHE_DIR": str(folder / "kernels"), "XDG_CACHE_HOME": str(folder / "tokens")}
    return run_jobs({name: Job(TRAIN, ["attention=triton"], steps=1, gib=3, environment=caches)}, folder)[name]


def step_rows(runs: Mapping[str, Run]) -> Iterator[list[str]]:
    def compared(work: str, ours: Run, theirs: Run) -> list[str]:
        speeds = f"{ours.speed / 1e3:,.0f}k", f"{theirs.speed / 1e3:,.0f}k", f"{ours.speed / theirs.speed:.2f}x"
        return [work, *speeds, f"{ours.gib:.1f}", f"{theirs.gib:.1f}", f"{ours.gib / theirs.gib:.3f}x"]

    yield ["work", "tokens/s", "baseline", "ratio", "peak GiB", "baseline", "ratio"]
    for name, work in WORKS.items():
        yield compared(work, runs[name], runs[f"{name}_baseline"])
    yield compared("`long_context`, 2 x 8,192, against `naive`", runs["triton"], runs["naive"])


def loss_rows(runs: Mapping[str, Run]) -> Iterator[list[str]]:
    def late_loss(name: str, last_step: int) -> str:
        if name not in runs:
            return ""
        return f"{statistics.fmean(line['loss'] for line in runs[name].lines[last_step - 20 : last_step]):.4f}"

    yield ["mean loss of 20 steps", "up to step", "flashgpt", "baseline", "flashgpt, another seed"]
    for name, work in WORKS.items():
        last = runs[name].job.steps
        yield [work, str(last), *(late_loss(name + kind, last) for kind in ("", "_baseline", "_seed"))]


def time_to(loss: float, run: Run) -> tuple[float, str]:
    """The seconds in training steps until the validation loss is as low, and a phrase for them."""
    step = min((step for step, reached in run.val_losses.items() if reached <= loss), default=None)
    seconds = (step or run.job.steps) * CHARACTERS_A_STEP / run.speed
    if step is None:
        return float("inf"), f"not within {seconds:.1f} s (best {min(run.val_losses.values()):.4f})"
    return seconds, f"{seconds:.1f} s (step {step:,})"


def other_rows(runs: Mapping[str, Run]) -> Iterator[list[str]]:
    yield ["work", "flashgpt", "baseline"]
    _, median = statistics.median_high(time_to(NANOGPT_LOSS, runs[f"fast_{seed}"]) for seed in SEEDS)
    _, recipe = time_to(NANOGPT_LOSS, runs["small_baseline"])
    yield [f"to a validation loss of {NANOGPT_LOSS} on tiny Shakespeare, median of three seeds", median, recipe]
    loss = min(runs["book"].val_losses.values())
    yield [f"to {loss:.4f} on the book", *(time_to(loss, runs[name])[1] for name in ("book", "book_baseline"))]
    speeds = (f"{runs[name].speed:.0f} tokens/s" for name in ("sampling", "sampling_baseline"))
    yield ["sampling GPT-2 124M at batch 1, against `transformers`' `generate`", *speeds]
    longest = runs["longest"]
    yield ["GPT-2 124M, 1 x 131,072", f"{longest.speed / 1e3:.0f}k tokens/s in {longest.gib:.1f} GiB", ""]


def print_table(rows: Iterator[list[str]]) -> None:
    header = next(rows)
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shakespeare", type=Path, help="tiny Shakespeare")
    parser.add_argument("book", type=Path, help="a text of 3 MB or more")
    parser.add_argument("folder", type=Path, help="a new folder, for the runs and their logs")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="GPT-2's, by name or path")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    runs = run_jobs(training_jobs(options.shakespeare, options.book, options.tokenizer), options.folder)
    for rows in (step_rows, loss_rows, other_rows):
        print_table(rows(runs))
    for name in ("cold", "warm"):
        seconds = time_start(options.folder, name).seconds_to_first_step
        print(f"From the command to the end of the first step, {name}: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
