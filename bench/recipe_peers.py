"""The other side of `recipes.py`: transformers and PEFT, with TRL and bitsandbytes, in bf16 and uncompiled."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.optim import AdamW8bit
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback

from luthier import Spec
from peer import IGNORED, Peer
from recipe_reference import dpo_trainer
from timing import LEARNING_RATE, Timing, tokens_per_second
from workloads import Row

QUANTIZATIONS = {
    "nf4": BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    ),
    # Without a threshold it looks for no outliers, which is its fastest way.
    "int8": BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),
}


def load(model: str, quantization: str = "none") -> Any:
    options = {"quantization_config": QUANTIZATIONS[quantization]} if quantization != "none" else {}
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, device_map="cpu", **options)


def adapt(spec: Spec) -> Any:
    """The model and a new adapter of a job. As in Luthier, the model's own dropout is off."""
    base, lora = load(spec["model"], spec.get("quantization", "none")), spec["lora"]
    settings = {"r": lora["r"], "lora_alpha": lora["alpha"], "lora_dropout": lora.get("dropout", 0.0)}
    config = LoraConfig(**settings, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, config, autocast_adapter_dtype=False).train()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
    return model


class RecipePeer(Peer):
    """The tuned peer, for any supervised job."""

    def __init__(self, spec: Spec) -> None:
        model = adapt(spec)
        base = model.get_base_model()
        head = base.get_output_embeddings()

        def loss(weight: Tensor, hidden: Tensor, labels: Tensor) -> Tensor:
            logits = torch.nn.functional.linear(hidden, weight, head.bias)
            return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")

        self.device, self.decoder, self.head, self.loss = "cpu", base.base_model, head.weight, loss
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.start = [parameter.detach().clone() for parameter in self.parameters]
        self.is_8bit = spec["hyperparameters"].get("optimizer") == "adamw_8bit"
        # MPT cannot tell packed rows apart.
        self.rows_per_pass = (1,) if base.config.model_type == "mpt" else (1, 2)

    def optimizer(self) -> torch.optim.Optimizer:
        if self.is_8bit:
            return AdamW8bit(self.parameters, lr=LEARNING_RATE, weight_decay=0.0)
        return super().optimizer()

    @torch.inference_mode()
    def evaluate(self, rows: list[Row], rows_per_pass: int) -> Timing:
        self.pass_loss(rows[:rows_per_pass])
        started = time.perf_counter()
        loss = sum(self.pass_loss(rows[at : at + rows_per_pass]).item() for at in range(0, len(rows), rows_per_pass))
        speed = sum(len(row["input_ids"]) for row in rows) / (time.perf_counter() - started)
        return Timing(speed, 0, [loss / sum(label != IGNORED for row in rows for label in row["labels"][1:])])


class StepEnds(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def dpo(spec: Spec, pairs: list[Row], step_tokens: list[int]) -> Timing:
    """One pair a pass, which pads least."""
    settings, ends = spec["hyperparameters"], StepEnds()
    with tempfile.TemporaryDirectory() as scratch:
        options = {"output_dir": scratch, "gradient_accumulation_steps": settings["batch_size"]}
        tokenizer = AutoTokenizer.from_pretrained(spec["model"])
        trainer = dpo_trainer(adapt(spec), tokenizer, pairs, {**settings, "batch_size": 1}, **options)
        trainer.log = lambda logs, *_: trainer.state.log_history.append(logs)
        trainer.add_callback(ends)
        trainer.train()
    return Timing(tokens_per_second(step_tokens, ends.times), 0, [trainer.state.log_history[0]["loss"]])


def merged(model: str, adapter: Path) -> Any:
    return PeftModel.from_pretrained(load(model), adapter).merge_and_unload()


def generation_speed(model: str, adapter: Path, prompt: str, tokens: int) -> float:
    """Tokens a second after the first, with the adapter merged beforehand."""
    tuned, tokenizer = merged(model, adapter), AutoTokenizer.from_pretrained(model)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )

    def seconds(count: int) -> float:
        started = time.perf_counter()
        tuned.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)
        return time.perf_counter() - started

    seconds(2)
    return (tokens - 1) / (seconds(tokens) - seconds(1))


def export_seconds(model: str, adapter: Path, output: Path) -> float:
    started = time.perf_counter()
    merged(model, adapter).save_pretrained(output)
    AutoTokenizer.from_pretrained(model).save_pretrained(output)
    return time.perf_counter() - started
