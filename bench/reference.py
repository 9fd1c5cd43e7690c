"""What transformers and PEFT compute for a short job: the expected values of the parity checks.

usage: reference.py FOLDER [MODEL ...]    writes the tiny models, a job for each and its expected values

The reference is as plain as can be: f32, one row at a time, eager attention.
"""

import json
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, get_cosine_schedule_with_warmup
from transformers.pytorch_utils import Conv1D

from dropout import install_masks
from models import READY_4BIT, TINY, write_4bit, write_model

Row = dict[str, list[int]]
Tensors = dict[str, torch.Tensor]

IGNORED = -100
# The norm is low enough that every step is clipped, and the decay high enough to show in the update.
HYPERPARAMETERS: dict[str, Any] = {
    "max_steps": 3,
    "batch_size": 5,
    "lr_scheduler": "cosine",
    "warmup_steps": 0,
    "weight_decay": 0.5,
    "max_grad_norm": 0.05,
}
# Enough for every row, and past the tiny MPT's configured length.
MAX_SEQ_LEN = 256
TARGETS = {"qwen3": ["q_proj", "v_proj", "up_proj"], "gpt2": ["c_attn", "mlp.c_proj"], "gpt2-4bit": ["c_fc"]}
# Expected values besides those of the plain job.
VARIANTS = {"phi3": ["nf4"], "gpt2": ["nf4"], "gpt_bigcode": ["int8"], "phi": ["dropout"]}
DROPOUT = 0.25


@dataclass
class Run:
    """A trainer's results. Gradients are taken before clipping, and tensors have PEFT's names."""

    losses: list[float]
    grad_norms: list[float]
    gradients: list[Tensors]
    adapter: Tensors


def uneven_rows(vocabulary: int) -> list[Row]:
    """Three steps: nested common prefixes; nothing in common; repeated rows and loss on shared tokens."""
    draw = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [draw.randrange(3, vocabulary) for _ in range(count)]

    def row(ids: list[int], *answers: range) -> Row:
        trained = {index for answer in answers for index in answer}
        return {"input_ids": ids, "labels": [token if i in trained else IGNORED for i, token in enumerate(ids)]}

    def exchange(prompt: list[int], answer: int) -> Row:
        return row(prompt + tokens(answer), range(len(prompt), len(prompt) + answer))

    system, topic, text = tokens(35), tokens(9), tokens(58)
    return [
        exchange(system + topic + tokens(3), 2),
        exchange(tokens(11), 13),
        exchange(system + tokens(7), 97),
        exchange(system + topic, 7),
        exchange(system + topic + tokens(30), 19),
        exchange(tokens(1), 1),
        exchange(tokens(29), 36),
        exchange(tokens(5), 59),
        row(tokens(77), range(10, 23), range(50, 77)),
        exchange(tokens(17), 3),
        row(text, range(1, 58)),
        row(text, range(30, 58)),
        row(text[:21], range(1, 21)),
        row(text[:40] + tokens(15), range(1, 55)),
        exchange(tokens(6), 5),
    ]


def load_base(model: str, device: str) -> Any:
    """In training mode only where bitsandbytes needs it: its CPU inference repacks the weights for bf16."""
    config = AutoConfig.from_pretrained(model)
    if config.model_type == "mpt":
        config.max_seq_len = max(config.max_seq_len, MAX_SEQ_LEN)
    base = AutoModelForCausalLM.from_pretrained(
        model, config=config, dtype=torch.float32, attn_implementation="eager", device_map=device
    )
    for module in base.modules():
        module.training = type(module).__name__ == "Linear4bit"
    return base


def write_job(
    model: str,
    folder: Path,
    rank: int,
    learning_rate: float,
    b_deviation: float,
    targets: str | Sequence[str] = "all-linear",
    device: str = "cpu",
    rslora: bool = False,
) -> None:
    """Writes job.json, its rows and a starting adapter whose B is not zero."""
    torch.manual_seed(1)
    base = load_base(model, device)
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank + 3, target_modules=targets, use_rslora=rslora, task_type="CAUSAL_LM"
    )
    adapted = get_peft_model(base, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=b_deviation)
    adapted.peft_config["default"].base_model_name_or_path = None
    base.name_or_path = base.config.name_or_path = ""
    adapted.save_pretrained(folder / "start")
    (folder / "start" / "README.md").unlink()
    rows = uneven_rows(base.config.vocab_size)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
    length = {"max_seq_len": MAX_SEQ_LEN} if base.config.model_type == "mpt" else {}
    job = {
        "model": "." if Path(model) == folder else model,
        "training_file": "rows.jsonl",
        "init_adapter": "start",
        "hyperparameters": {**HYPERPARAMETERS, **length, "learning_rate": learning_rate},
        "data": {"shuffle": False},
        "checkpoint": {"every_steps": 1},
    }
    (folder / "job.json").write_text(json.dumps(job, indent=2) + "\n")


def rounded(weight: torch.Tensor, quantization: str) -> torch.Tensor:
    """The values that bitsandbytes keeps of an [outputs, inputs] matrix."""
    from bitsandbytes import functional

    result: torch.Tensor
    if quantization == "nf4":
        codes, state = functional.quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
        result = functional.dequantize_4bit(codes, state)
    else:
        codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
        result = functional.int8_vectorwise_dequant(codes, scales)
    return result


def round_layers(base: Any, quantization: str) -> None:
    for module in base.base_model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = rounded(module.weight.data, quantization)
        elif isinstance(module, Conv1D):
            module.weight.data = rounded(module.weight.data.T.contiguous(), quantization).T


def train(model: str, folder: Path, device: str = "cpu", quantization: str = "none", dropout: float = 0.0) -> Run:
    """Runs the job that `write_job` left in `folder`."""
    settings = json.loads((folder / "job.json").read_text())["hyperparameters"]
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    base = load_base(model, device)
    if quantization != "none":
        round_layers(base, quantization)
    adapted = PeftModel.from_pretrained(base, folder / "start", is_trainable=True)
    place = install_masks(adapted, dropout)
    trained = {name.replace(".default", ""): p for name, p in adapted.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), settings["learning_rate"], weight_decay=settings["weight_decay"])
    schedule = get_cosine_schedule_with_warmup(optimizer, settings["warmup_steps"], settings["max_steps"])
    run = Run([], [], [], {})
    for step in range(settings["max_steps"]):
        batch = rows[step * settings["batch_size"] :][: settings["batch_size"]]
        targets = sum(label != IGNORED for row in batch for label in row["labels"])
        run.losses.append(0.0)
        for index, row in enumerate(batch):
            place.step, place.row = step + 1, index
            inputs = {name: torch.tensor([values], device=device) for name, values in row.items()}
            loss = adapted(**inputs, num_items_in_batch=targets, use_cache=False).loss
            loss.backward()
            run.losses[-1] += loss.item()
        run.gradients.append({name: p.grad.to("cpu", copy=True) for name, p in trained.items()})
        run.grad_norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), settings["max_grad_norm"]).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    run.adapter = {name: p.detach().cpu() for name, p in trained.items()}
    return run


def write_fixture(root: Path, name: str) -> None:
    folder = root / name
    if name in READY_4BIT:
        source, double, skipped = READY_4BIT[name]
        write_4bit(root / source, double, skipped, folder)
    else:
        write_model(TINY[name], folder)
    targets, rslora = TARGETS.get(name, "all-linear"), name == "qwen2"
    write_job(str(folder), folder, rank=5, learning_rate=3e-4, b_deviation=0.05, targets=targets, rslora=rslora)
    (folder / "expected").mkdir(exist_ok=True)
    for variant in ["none", *VARIANTS.get(name, [])]:
        settings: dict[str, Any] = {"dropout": DROPOUT} if variant == "dropout" else {"quantization": variant}
        run = train(str(folder), folder, **settings)
        tensors = {"losses": torch.tensor(run.losses), "grad_norms": torch.tensor(run.grad_norms)}
        for step, gradients in enumerate(run.gradients, start=1):
            tensors |= {f"gradient.{step}.{key}": value for key, value in gradients.items()}
        tensors |= {f"adapter.{key}": value for key, value in run.adapter.items()}
        save_file(tensors, folder / "expected" / f"{variant}.safetensors")
        print(name, variant, run.losses, run.grad_norms)


if __name__ == "__main__":
    for fixture in sys.argv[2:] or [*TINY, *READY_4BIT]:
        write_fixture(Path(sys.argv[1]), fixture)
