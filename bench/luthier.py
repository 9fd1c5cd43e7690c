"""Runs the `luthier` binary as a user would."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from timing import LEARNING_RATE, Timing, kill_if_hung, tokens_per_second
from workloads import Row, read_json_lines, write_json_lines

BINARY = os.environ.get("LUTHIER_BINARY", str(Path(__file__).resolve().parent.parent / "target/release/luthier"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Spec = dict[str, Any]


def recipe(model: str, rows: Path, batch: int = 8, rank: int = 16, max_seq_len: int | None = None) -> Spec:
    """The peer's job: every row once, in file order, at a constant rate."""
    schedule = {"learning_rate": LEARNING_RATE, "lr_scheduler": "constant", "warmup_steps": 0}
    return {
        "model": model,
        "training_file": str(rows),
        "hyperparameters": {"n_epochs": 1, "batch_size": batch, "max_seq_len": max_seq_len, **schedule},
        "lora": {"r": rank, "alpha": 2 * rank},
        "data": {"shuffle": False, "overlong": "truncate"},
    }


def write_spec(spec: Spec, folder: Path) -> str:
    (folder / "spec.json").write_text(json.dumps(spec))
    return str(folder / "spec.json")


def tokenize(model: str, rows: list[Row], max_seq_len: int) -> list[Row]:
    """The tokens and labels that Luthier trains on, for the peer to train on too."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_json_lines(folder / "rows.jsonl", rows)
        spec = write_spec(recipe(model, folder / "rows.jsonl", max_seq_len=max_seq_len), folder)
        with (folder / "tokens.jsonl").open("w") as tokens:
            subprocess.run([BINARY, "preview", spec, "--json"], stdout=tokens, check=True)
        return [{key: row[key] for key in ("input_ids", "labels")} for row in read_json_lines(folder / "tokens.jsonl")]


def start(spec: Spec, output: Path, device: str, *flags: str) -> subprocess.Popen[str]:
    output.mkdir(parents=True, exist_ok=True)
    command = [BINARY, "train", write_spec(spec, output), "--output", str(output / "run"), "--device", device, "--json"]
    process = subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    if device != "cpu":
        kill_if_hung(process)
    return process


def timed_lines(spec: Spec, output: Path, device: str, *flags: str) -> tuple[list[tuple[Row, float]], int]:
    """Trains. Gives each line with the time at which it came, and the peak resident MiB."""
    process = start(spec, output, device, *flags)
    assert process.stdout and process.stderr
    lines = [(json.loads(line), time.perf_counter()) for line in process.stdout]
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"luthier train ended with {process.returncode}: {errors.strip()[-2000:]}")
    return lines, usage.ru_maxrss >> 10


def train(spec: Spec, output: Path, device: str, *flags: str) -> Timing:
    """Steps are timed from outside, as their lines arrive. Memory is resident on a CPU, and the plan's on a GPU."""
    started = time.perf_counter()
    lines, resident = timed_lines(spec, output, device, *flags)
    steps, ends = zip(*[(line, end) for line, end in lines if "step" in line], strict=True)
    planned = steps[-1]["memory_bytes"] >> 20
    return Timing(
        tokens_per_second([step["tokens"] for step in steps], list(ends)),
        resident if device == "cpu" else planned,
        [step["train_loss"] for step in steps],
        f"{steps[-1]['tokens']} tokens in the last step, {ends[0] - started:.1f} s to the first, planned {planned} MiB",
        lines[-1][0].get("profile", []),
    )


def profile_table(timing: Timing) -> str:
    total = sum(kernel["seconds"] for kernel in timing.profile)
    rows = [f"{'kernel':<28}{'calls':>8}{'us a call':>11}{'share':>8}{'GFLOP/s':>10}{'GB/s':>8}"]
    for kernel in timing.profile:
        seconds = kernel["seconds"]
        rows.append(
            f"{kernel['name']:<28}{kernel['calls']:>8}{1e6 * seconds / kernel['calls']:>11.1f}{seconds / total:>8.1%}"
            f"{kernel['flops'] / seconds / 1e9:>10.0f}{kernel['bytes'] / seconds / 1e9:>8.0f}"
        )
    return "\n".join(rows)
