"""Holds `luthier train` to transformers + PEFT on any model and device, at the limits of the engine's tests.

usage: parity.py [MODEL] [--device D] [--precision P ...] [--quantization Q]
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

import luthier
import reference
from reference import Run, Tensors

# The loss, and each gradient by relative L2. FP8 has none: its effect is measured and reported.
LIMITS = {"f32": (1e-4, 1e-4), "bf16": (5e-3, 5e-2), "f16": (5e-3, 5e-2)}
UPDATE_LIMIT = 1e-3


@dataclass
class Distance:
    """The worst over all steps and tensors."""

    precision: str
    loss: float
    gradient: float
    update: float

    @property
    def passes(self) -> bool:
        loss, gradient = LIMITS.get(self.precision, (sys.float_info.max,) * 2)
        update_passes = self.update <= UPDATE_LIMIT or self.precision != "f32"
        return self.loss <= loss and self.gradient <= gradient and update_passes

    def __str__(self) -> str:
        update = f", update {self.update:.1e}" if self.precision == "f32" else ""
        return f"loss {self.loss:.1e}, gradients {self.gradient:.1e}{update}"


def worst(values: list[float]) -> float:
    """Unlike `max`, this keeps a NaN."""
    return torch.tensor(values, dtype=torch.float64).max().item()


def distance(found: Tensors, expected: Tensors) -> float:
    assert found.keys() == expected.keys()
    return worst([((found[name] - value).norm() / value.norm()).item() for name, value in expected.items()])


def run_luthier(model: str, folder: Path, device: str, precision: str, quantization: str) -> Run:
    """Recovers each step's gradient from its checkpoint: AdamW's first moment gains a tenth of it, clipped."""
    spec = json.loads((folder / "job.json").read_text())
    spec |= {"model": model, "precision": precision, "quantization": quantization} | {
        k: str(folder / spec[k]) for k in ("training_file", "init_adapter")
    }
    with tempfile.TemporaryDirectory() as output:
        run = Run(luthier.train(spec, Path(output), device).losses, [], [], {})
        states = {path.parent: json.loads(path.read_text())["progress"] for path in Path(output).rglob("state.json")}
        before: Tensors = {}
        for checkpoint in sorted(states, key=lambda checkpoint: states[checkpoint]["metrics"]["step"]):
            run.grad_norms.append(states[checkpoint]["metrics"]["grad_norm"])
            clip = min(1.0, spec["hyperparameters"]["max_grad_norm"] / (run.grad_norms[-1] + 1e-6))
            saved = load_file(checkpoint / "optimizer.safetensors")
            moment = {name.removeprefix("exp_avg."): v for name, v in saved.items() if name.startswith("exp_avg.")}
            run.gradients.append({name: (v - 0.9 * before.get(name, 0)) * 10 / clip for name, v in moment.items()})
            before = moment
        run.adapter = load_file(Path(output) / "run/adapter/adapter_model.safetensors")
    return run


def compare(
    model: str, folder: Path, expected: Run, device: str, precision: str, quantization: str = "none"
) -> Distance:
    found = run_luthier(model, folder, device, precision, quantization)
    start = load_file(folder / "start/adapter_model.safetensors")
    updates = [{name: run.adapter[name] - value for name, value in start.items()} for run in (found, expected)]
    return Distance(
        precision,
        worst([abs(a - b) for a, b in zip(found.losses, expected.losses, strict=True)]),
        worst([distance(a, b) for a, b in zip(found.gradients, expected.gradients, strict=True)]),
        distance(*updates),
    )


def expect(model: str, folder: Path, device: str, quantization: str = "none") -> Run:
    """A job for a full-size model, and PEFT's run of it."""
    reference.write_job(model, folder, rank=12, learning_rate=2e-5, b_deviation=0.002, device=device)
    return reference.train(model, folder, device, quantization)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=luthier.SMOL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", nargs="+", default=["f32", "bf16"])
    parser.add_argument("--quantization", choices=["none", "int8", "nf4"], default="none")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        expected = expect(args.model, Path(name), args.device, args.quantization)
        results = [
            compare(args.model, Path(name), expected, args.device, precision, args.quantization)
            for precision in args.precision
        ]
    for result in results:
        print(f"{'pass' if result.passes else 'FAIL'}  {result.precision}: {result}")
    sys.exit(not all(result.passes for result in results))


if __name__ == "__main__":
    main()
