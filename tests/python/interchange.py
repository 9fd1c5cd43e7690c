"""What the import and export tests share. They run in an empty folder, with the path of `luthier` as their argument."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "engine/tests/fixtures"
BINARY = sys.argv[1]

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def run(*command, succeeds=True):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    assert (done.returncode == 0) == succeeds, f"{command}:\n{done.stdout}{done.stderr}"
    return done


def export(adapter, model, kind, output):
    run(BINARY, "export", adapter, "--model", model, "--format", kind, "--output", output)
    return Path(output)


def train(name, succeeds=True, **spec):
    """Runs a job in f32 on the fixtures' rows, in their order. Gives its losses by step, and standard error."""
    spec = {"training_file": FIXTURES / "llama/rows.jsonl", "precision": "f32", "data": {"shuffle": False}} | spec
    Path(f"{name}.json").write_text(json.dumps(spec, default=lambda path: str(path.absolute())))
    done = run(BINARY, "train", f"{name}.json", "--output", name, "--json", succeeds=succeeds)
    return {line["step"]: line["train_loss"] for line in map(json.loads, done.stdout.splitlines())}, done.stderr


def load(folder):
    """In f32, whatever the files hold. No weight may be missing or left over."""
    settings = {"dtype": torch.float32, "attn_implementation": "eager", "device_map": "cpu"}
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    assert not any(found.values()), (folder, found)
    return model.dequantize(torch.float32) if getattr(model, "is_quantized", False) else model


def copy_without_weights(model, to):
    return Path(shutil.copytree(model, to, ignore=shutil.ignore_patterns("*.safetensors", "expected", "start")))


def report(case, actual, expected, limit):
    """Fails on NaN too."""
    difference = (torch.as_tensor(actual) - torch.as_tensor(expected)).abs().max().item()
    assert difference <= limit, f"{case}: {difference} is more than {limit}"
    print(f"{case}: within {difference:.1e}")
