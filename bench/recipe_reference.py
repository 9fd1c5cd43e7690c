"""What TRL and transformers compute for DPO and for greedy generation on the tiny models.

usage: recipe_reference.py FOLDER    writes FOLDER/recipes, from the models that reference.py left in FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer

from models import TINY
from reference import Tensors, load_base
from workloads import Row, write_json_lines

# Answers that start alike, one that starts the other, a prompt given twice, and very uneven lengths.
PAIRS = [
    ("What colour is the sky on a clear day? ", "Blue.", "Green, as a rule."),
    ("What colour is the sky on a clear day? ", "Blue, and paler near the horizon.", "Blue, and plaid."),
    ("Count: ", "1 2 3", "1 2 3 3 3 3 3 3 3 3 3 3 3 3 3 3 3 3 3 3 3 3"),
    ("Say no. ", "N", "Y"),
    ("A question that goes on for a good while, and then for a while longer: why? ", "Because it does.", "No."),
    ("What colour is coal? ", "Black, with a shine where it breaks.", "Black"),
    ("Two and two? ", "Four.", "Five."),
    ("?", "Please ask a question.", "Go away."),
]
DPO_JOB: dict[str, Any] = {
    "model": "llama",
    "training_file": "pairs.jsonl",
    "method": {"type": "dpo"},
    "hyperparameters": {
        "max_steps": 3,
        "batch_size": 4,
        "beta": 0.2,
        "learning_rate": 3e-4,
        "lr_scheduler": "constant",
        "warmup_steps": 0,
        "max_grad_norm": 0,
    },
    "data": {"shuffle": False, "chat_template": "none"},
    "checkpoint": {"every_steps": 1},
}
METRICS = ["loss", "mean_token_accuracy", "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"]
# The answers cross the threshold of longrope and leave every window.
MESSAGES = [{"role": "user", "content": "Tell me about the lute, please."}]
MAX_TOKENS = 40


class InOrder(DPOTrainer):
    def _get_train_sampler(self, *_: Any) -> Any:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def dpo_trainer(model: Any, tokenizer: Any, pairs: list[Row], settings: dict[str, Any], **options: Any) -> InOrder:
    """TRL's trainer for a job's `hyperparameters`, at a constant rate and with the pairs in their order."""
    config = DPOConfig(
        per_device_train_batch_size=settings["batch_size"],
        max_steps=settings["max_steps"],
        learning_rate=settings["learning_rate"],
        max_grad_norm=settings["max_grad_norm"],
        beta=settings["beta"],
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    return InOrder(model, args=config, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer)


class Gradients(TrainerCallback):
    def __init__(self) -> None:
        self.tensors: Tensors = {}

    def on_pre_optimizer_step(self, _args: Any, state: Any, _control: Any, **others: Any) -> None:
        step = state.global_step + 1
        for name, parameter in others["model"].named_parameters():
            if parameter.requires_grad and step in (1, 3):
                self.tensors[f"gradient.{step}.{name.replace('.default', '')}"] = parameter.grad.clone()


def write_dpo(model: Path, folder: Path) -> None:
    pairs = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in PAIRS]
    write_json_lines(folder / "pairs.jsonl", pairs)
    (folder / "dpo.json").write_text(json.dumps(DPO_JOB, indent=2) + "\n")
    adapted = PeftModel.from_pretrained(load_base(str(model), "cpu"), model / "start", is_trainable=True)
    gradients = Gradients()
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = AutoTokenizer.from_pretrained(model)
        trainer = dpo_trainer(adapted, tokenizer, pairs, DPO_JOB["hyperparameters"], output_dir=scratch)
        trainer.add_callback(gradients)
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    metrics = {f"metrics.{name}": torch.tensor([step[name] for step in steps]) for name in METRICS}
    save_file(metrics | gradients.tensors, folder / "dpo.safetensors")


def greedy(model: Any, prompt: torch.Tensor, end: int) -> list[int]:
    options = {"do_sample": False, "max_new_tokens": MAX_TOKENS, "eos_token_id": end}
    ids = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)
    return list(ids[0, prompt.shape[1] :].tolist())


def write_greedy(root: Path, folder: Path) -> None:
    answers = {}
    for name in TINY:
        tokenizer = AutoTokenizer.from_pretrained(root / "llama")
        prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        base = load_base(str(root / name), "cpu")
        plain = greedy(base, prompt, tokenizer.eos_token_id)
        adapted = PeftModel.from_pretrained(base, root / name / "start")
        answers[name] = [plain, greedy(adapted, prompt, tokenizer.eos_token_id)]
        print(name, *answers[name], sep="\n")
    expected = {"messages": MESSAGES, "max_tokens": MAX_TOKENS, "answers": answers}
    (folder / "greedy.json").write_text(json.dumps(expected) + "\n")


def write_code(folder: Path) -> None:
    """Source files in the columns of The Stack, for the StarCoder example."""
    files = [{"content": f"def times_{n}(x):\n    return {n} * x\n", "lang": "Python"} for n in range(40)]
    Dataset.from_list(files).to_parquet(folder / "code.parquet")


if __name__ == "__main__":
    fixtures = Path(sys.argv[1])
    (fixtures / "recipes").mkdir(exist_ok=True)
    write_dpo(fixtures / "llama", fixtures / "recipes")
    write_greedy(fixtures, fixtures / "recipes")
    write_code(fixtures / "recipes")
