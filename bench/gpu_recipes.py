"""Holds a card to the CPU on the recipes whose references, bitsandbytes and TRL, a GPU machine may lack.

The engine's tests hold the CPU to those references, on the same tiny models.
"""

import json
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import luthier
import models
import parity
from timing import PATIENCE_SECONDS

# The tiny model and its quantization.
RECIPES = {
    "nf4": ("phi3", "nf4"),
    "int8": ("gpt_bigcode", "int8"),
    "ready 4-bit": ("mistral-4bit", "nf4"),
    "dropout": ("phi", "none"),
    "dpo": ("llama", "none"),
}


def write_job(recipe: str, fixtures: Path, folder: Path) -> str:
    """Gives the model, whose folder holds the job."""
    shutil.copytree(fixtures / RECIPES[recipe][0], folder)
    if recipe == "dropout":
        config = folder / "start/adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_dropout": 0.25}))
    if recipe == "dpo":
        spec = json.loads((fixtures / "recipes/dpo.json").read_text())
        spec |= {"training_file": str(fixtures / "recipes/pairs.jsonl"), "init_adapter": "start"}
        spec["hyperparameters"]["max_grad_norm"] = 1.0
        (folder / "job.json").write_text(json.dumps(spec))
    return str(folder)


def trains_alike(recipe: str, fixtures: Path, folder: Path, device: str, precision: str) -> str:
    model, quantization = write_job(recipe, fixtures, folder), RECIPES[recipe][1]
    expected = parity.run_luthier(model, folder, "cpu", "f32", quantization)
    distance = parity.compare(model, folder, expected, device, precision, quantization)
    assert distance.passes, distance
    return str(distance)


def answers_alike(model: Path, device: str) -> str:
    def answer(where: str) -> bytes:
        command = [luthier.BINARY, "generate", str(model / "start"), "Tell me about the lute.", "--model", str(model)]
        flags = ["--device", where, "--precision", "f32", "--max-tokens", "40"]
        return subprocess.run([*command, *flags], capture_output=True, check=True, timeout=PATIENCE_SECONDS).stdout

    expected, found = answer("cpu"), answer(device)
    assert found == expected and expected.strip(), f"{found!r} against {expected!r}"
    return "the same answer"


def checks(fixtures: Path, scratch: Path, device: str, precisions: list[str]) -> dict[str, Callable[[], str]]:
    training = {
        f"{recipe}, {p}": partial(trains_alike, recipe, fixtures, scratch / f"{recipe}-{p}", device, p)
        for recipe in RECIPES
        for p in precisions
        if p != "fp8"
    }
    generation = {f"generation, {name}": partial(answers_alike, fixtures / name, device) for name in models.TINY}
    return {**training, **generation}
