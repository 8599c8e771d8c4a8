"""What a worker does with one implementation of one case."""

import gc

import torch

from flashgpt.bench.case import ERROR_LIMITS, Case, Program, WrongResult
from flashgpt.bench.results import Result, Samples
from flashgpt.bench.timing import Stopwatch
from flashgpt.hardware import Hardware


class Runner:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.loaded: dict[str, tuple[Program, dict[str, Stopwatch]]] = {}

    def check(self, case: Case, implementation: str) -> Result:
        """Runs every pass, which compiles it, and compares the results with float64."""
        program = case.build(implementation, self.hardware.device)
        with program.context():
            errors = program.errors()
        limit = ERROR_LIMITS[case.options.dtype]
        for name, error in errors.items():
            if not error <= limit:
                raise WrongResult(f"{name} is off by {error:.1e}, over the limit of {limit:.0e}")
        return Result(kernel=program.kernel, errors=errors)

    def load(self, case: Case, implementation: str) -> dict[str, int]:
        """Makes an implementation ready for its turns. Returns the peak memory of each pass."""
        program = case.build(implementation, self.hardware.device)
        with program.context():
            watches = {name: Stopwatch(call, self.hardware) for name, call in program.passes.items()}
        self.loaded[implementation] = program, watches
        return {name: watch.peak_bytes for name, watch in watches.items()}

    def loaded_names(self) -> list[str]:
        return list(self.loaded)

    def take_turn(self, implementation: str, pass_name: str, turn_ms: float) -> Samples:
        program, watches = self.loaded[implementation]
        with program.context():
            return watches[pass_name].take_turn(turn_ms)

    def release(self) -> None:
        """Hands memory back to the GPU, which the workers share."""
        self.loaded.clear()
        gc.collect()
        gc.freeze()  # what is left is modules and compiled code, and collecting it would pause a timed call
        if self.hardware.is_gpu:
            torch.cuda.empty_cache()
