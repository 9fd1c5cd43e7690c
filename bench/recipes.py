"""Times each architecture and each recipe in Luthier and in its peer in turn, on the CPU, and prints the ratios.

The architectures have random weights and about the size of GPT-2. The recipes run on SmolLM2-135M-Instruct.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import transformers

import luthier
import recipe_peers
from luthier import SMOL, Spec
from models import Config, gpt2_shape, shape, write_model
from timing import WARM_STEPS, Timing, tokens_per_second
from workloads import Row, read_json_lines, shuffled, write_json_lines

BATCH = 4
STEPS = WARM_STEPS + 2
VALIDATION_ROWS = 16
GENERATED_TOKENS = 65
PROMPT = "Write a long story about a luthier."
# The rows are SmolLM2's tokens.
VOCABULARY = 49152
GATED, PLAIN = shape(768, 2048, 12, 12, 4, VOCABULARY), gpt2_shape(768, 3072, 12, 12, VOCABULARY)
ARCHITECTURES: dict[str, Config] = {
    "llama": {"model_type": "llama", **GATED},
    "mistral": {"model_type": "mistral", **GATED},
    "phi3": {"model_type": "phi3", **GATED},
    "qwen2": {"model_type": "qwen2", **GATED},
    "qwen3": {"model_type": "qwen3", **GATED, "head_dim": 128},
    "gemma3": {"model_type": "gemma3_text", **shape(640, 2048, 12, 4, 1, VOCABULARY), "sliding_window": 512},
    "phi": {"model_type": "phi", **shape(768, 3072, 12, 12, 12, VOCABULARY)},
    "mpt": {"model_type": "mpt", "d_model": 768, "n_layers": 12, "n_heads": 12, "vocab_size": VOCABULARY},
    "gpt_bigcode": {"model_type": "gpt_bigcode", **PLAIN},
    "gpt2": {"model_type": "gpt2", **PLAIN},
}
# The unit, Luthier's figure and the peer's. More is better.
Figures = tuple[str, float, float]


def job(model: str, rows: list[Row], folder: Path, **changes: object) -> Spec:
    write_json_lines(folder / "rows.jsonl", rows)
    spec = luthier.recipe(model, folder / "rows.jsonl", BATCH)
    for key, value in changes.items():
        spec[key] = spec.get(key, {}) | value if isinstance(value, dict) else value
    return spec


def chat_tokens(data: Path, count: int) -> list[Row]:
    return luthier.tokenize(SMOL, shuffled("chat", data, 0)[:count], 1024)


def against_fastest(ours: Timing, peers: list[Timing]) -> Figures:
    """Equal first losses show that both did the same work."""
    for peer in peers:
        assert abs(ours.losses[0] - peer.losses[0]) < 0.03 * peer.losses[0], f"{ours.losses} against {peer.losses}"
    return "tokens/s", ours.tokens_per_second, max(peer.tokens_per_second for peer in peers)


def training(data: Path, folder: Path, model: str = SMOL, **changes: object) -> Figures:
    rows = chat_tokens(data, STEPS * BATCH)
    spec = job(model, rows, folder, **changes)
    ours, peer = luthier.train(spec, folder, "cpu"), recipe_peers.RecipePeer(spec)
    steps = [rows[first : first + BATCH] for first in range(0, len(rows), BATCH)]
    return against_fastest(ours, [peer.train(steps, count) for count in peer.rows_per_pass])


def architecture(config: Config, data: Path, folder: Path) -> Figures:
    write_model(config, folder / "model")
    return training(data, folder, str(folder / "model"))


def dpo(data: Path, folder: Path) -> Figures:
    """Each question's rejected answer is the next one's. No pair is met twice, so each needs its reference."""
    rows = read_json_lines(data / "gsm8k.jsonl")[: STEPS * BATCH + 1]
    pairs = [
        {"prompt": row["question"] + "\n", "chosen": row["answer"], "rejected": following["answer"]}
        for row, following in pairwise(rows)
    ]
    spec = job(SMOL, pairs, folder, method={"type": "dpo"})
    spec["hyperparameters"] |= {"max_steps": STEPS, "beta": 0.1, "max_grad_norm": 1.0}
    spec["data"]["chat_template"] = "none"
    steps, ends = timed_steps(spec, folder)
    tokens = [step["tokens"] for step in steps]
    ours = Timing(tokens_per_second(tokens, ends), 0, [steps[0]["train_loss"]])
    return against_fastest(ours, [recipe_peers.dpo(spec, pairs, tokens)])


def timed_steps(spec: Spec, folder: Path) -> tuple[list[Row], list[float]]:
    """Each step's metrics, and when they came."""
    lines, _ = luthier.timed_lines(spec, folder, "cpu")
    return [line for line, _ in lines if "train_loss" in line], [end for line, end in lines if "train_loss" in line]


def evaluation(data: Path, folder: Path) -> Figures:
    """The time between two steps' lines, less the second step's own."""
    rows = chat_tokens(data, VALIDATION_ROWS)
    spec = job(SMOL, rows, folder, validation_file="rows.jsonl", evaluation={"every_steps": 1})
    spec["hyperparameters"] |= {"max_steps": 2, "learning_rate": 0}
    (_, last), (before, after) = timed_steps(spec, folder)
    seconds = after - before - last["tokens"] / last["tokens_per_second"]
    ours = Timing(sum(len(row["input_ids"]) for row in rows) / seconds, 0, [last["valid_loss"]])
    peer = recipe_peers.RecipePeer(spec)
    return against_fastest(ours, [peer.evaluate(rows, count) for count in (1, 2, 4)])


def short_adapter(data: Path, folder: Path) -> Path:
    timed_steps(job(SMOL, chat_tokens(data, BATCH), folder), folder)
    return folder / "run" / "adapter"


def seconds_of(*arguments: object) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run([luthier.BINARY, *map(str, arguments)], capture_output=True, text=True, check=True)
    return time.perf_counter() - started, done.stdout


def generation(data: Path, folder: Path) -> Figures:
    """Tokens after the first: a long answer's time less that of a single token."""
    adapter = short_adapter(data, folder)
    ask = partial(seconds_of, "generate", adapter, PROMPT, "--device=cpu", "--temperature=0", "--json", "--max-tokens")
    (short, _), (long, output) = min(ask(1), ask(1)), ask(GENERATED_TOKENS)
    assert json.loads(output.splitlines()[-1])["completion_tokens"] == GENERATED_TOKENS, output
    peer = recipe_peers.generation_speed(SMOL, adapter, PROMPT, GENERATED_TOKENS)
    return "tokens/s", (GENERATED_TOKENS - 1) / (long - short), peer


def export(data: Path, folder: Path) -> Figures:
    """Luthier's whole command, against the peer's work after its imports."""
    adapter = short_adapter(data, folder)
    ours, _ = seconds_of("export", adapter, "--format=merged", "--output", folder / "ours")
    return "exports/min", 60 / ours, 60 / recipe_peers.export_seconds(SMOL, adapter, folder / "peer")


CASES: dict[str, Callable[[Path, Path], Figures]] = {
    **{name: partial(architecture, config) for name, config in ARCHITECTURES.items()},
    "nf4": partial(training, quantization="nf4"),
    "int8": partial(training, quantization="int8"),
    "adamw_8bit": partial(training, hyperparameters={"optimizer": "adamw_8bit"}),
    "dropout": partial(training, lora={"dropout": 0.1}),
    "dpo": dpo,
    "evaluation": evaluation,
    "generation": generation,
    "export": export,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data sets")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Path | Unit | Luthier | Peer | Ratio |\n|---|---|---|---|---|")
    for name in args.cases:
        with tempfile.TemporaryDirectory() as scratch:
            unit, ours, peer = CASES[name](args.data, Path(scratch))
        print(f"| {name} | {unit} | {ours:,.0f} | {peer:,.0f} | {ours / peer:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
