"""Gives Luthier files that PyTorch and Hugging Face's Trainer wrote."""

import json
import shutil
from pathlib import Path

import torch
import yaml
from interchange import BINARY, FIXTURES, REPOSITORY, copy_without_weights, export, load, report, run, train
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainerCallback, TrainingArguments

ROWS = [json.loads(line) for line in (FIXTURES / "llama/rows.jsonl").read_text().splitlines()]
SHARED = {"max_steps": 8, "learning_rate": 0.003, "warmup_steps": 2, "weight_decay": 0.1, "max_grad_norm": 0.5}
# Inside the second epoch of three steps.
SAVED = 4


def trainer_run(name, model, rank, **arguments):
    return fit(name, load(FIXTURES / model), rank, 13, ROWS, [], **arguments)


def fit(name, base, rank, alpha, rows, callbacks, **arguments):
    """Gives the losses by step. A row at a time, since Phi-3's RoPE depends on the longest row of a padded batch."""
    torch.manual_seed(0)
    for module in base.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    lora = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    arguments = TrainingArguments(
        name,
        per_device_train_batch_size=1,
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=True,
        **SHARED | {"gradient_accumulation_steps": 5, "save_steps": SAVED} | arguments,
    )
    trainer = Trainer(get_peft_model(base, lora), arguments, train_dataset=rows, callbacks=callbacks)
    trainer.callback_handler.on_log = lambda _arguments, _state, control, _logs: control
    trainer.train()
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}


def resume(name, model, checkpoint, succeeds=True, **settings):
    hyperparameters = SHARED | {"batch_size": 5, "lr_scheduler": "cosine"} | settings
    return train(name, succeeds, model=FIXTURES / model, resume_from=checkpoint, hyperparameters=hyperparameters)


def continuing_gives_the_trainers_own_losses():
    # Phi-3 declares its modules in another order than it runs them. At rank 80, some of Llama's matrices are large
    # enough for bitsandbytes to keep in 8 bits, and some are not.
    for name, model, rank, theirs, ours, limit in [
        ("llama", "llama", 5, "adamw_torch", "adamw", 1e-5),
        ("phi3", "phi3", 5, "adamw_torch_fused", "adamw", 1e-5),
        ("gpt2", "gpt2", 5, "adamw_torch", "adamw", 1e-5),
        ("8-bit", "llama", 80, "adamw_bnb_8bit", "adamw_8bit", 1e-3),
    ]:
        expected = trainer_run(f"trainer-{name}", model, rank, optim=theirs)
        losses, told = resume(name, model, Path(f"trainer-{name}/checkpoint-{SAVED}"), optimizer=ours)
        assert list(losses) == [5, 6, 7, 8], losses
        assert told.count("warning") == 1 and "not the Trainer's random state" in told, told
        report(
            f"{name}, losses after the Trainer's step 4", list(losses.values()), [expected[s] for s in losses], limit
        )


def what_is_not_carried_over_is_said():
    trainer_run("trainer-other", "llama", 5, max_steps=4, adam_beta2=0.95, gradient_accumulation_steps=10)
    checkpoint = Path(f"trainer-other/checkpoint-{SAVED}")
    _, told = resume("other", "llama", checkpoint, learning_rate=0.001)
    for part in ["{max_steps: 4, batch_size: 10, learning_rate: 0.003}", "cosine schedule", "adam_beta2 was 0.95"]:
        assert part in told, told

    # The Trainer writes a loss that overflowed as NaN, which is not JSON.
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    state["log_history"][0]["grad_norm"] = float("nan")
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    assert resume("nan", "llama", checkpoint)[0]

    dpo = {"model": FIXTURES / "llama", "training_file": FIXTURES / "recipes/pairs.jsonl", "method": {"type": "dpo"}}
    assert "of a supervised run" in train("dpo", succeeds=False, resume_from=checkpoint, **dpo)[1]

    trainer_run("trainer-adafactor", "llama", 5, max_steps=4, optim="adafactor")
    for cause, other in [
        ("not the AdamW", "adafactor"),
        ("parameters, and the adapter", "phi3"),
        ("no place", "8-bit"),
    ]:
        shutil.copy(f"trainer-{other}/checkpoint-{SAVED}/optimizer.pt", checkpoint)
        _, told = resume("refused", "llama", checkpoint, succeeds=False)
        assert cause in told and "optimizer.pt" in told and "init_adapter" in told, told
    print("what is not carried over is said")


class StopAfter303(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 303


def the_phi_3_example_goes_on_from_the_trainers_step_300():
    """Halfway through a QLoRA run with 8-bit AdamW, in Phi-3's shape and in Mistral's."""
    rows = [{"instruction": f"Add {n}.", "input": "3" * (n % 2), "output": str(n + 3)} for n in range(600)]
    Path("alpaca.json").write_text(json.dumps(rows))
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    for name, quantizing in [("phi3", {"quantization_config": nf4}), ("mistral-4bit", {})]:
        model = Path(shutil.copytree(FIXTURES / name, f"example-{name}"))
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
        spec = yaml.safe_load((REPOSITORY / "examples/phi-3-mini-qlora.yaml").read_text())
        spec |= {"model": f"./{model}", "training_file": "alpaca.json", "resume_from": None}
        spec["hyperparameters"]["batch_size"], spec["data"]["shuffle"] = 1, False
        Path("example.json").write_text(json.dumps(spec))
        previewed = map(json.loads, run(BINARY, "preview", "example.json", "--json").stdout.splitlines())
        tokens = [{key: row[key] for key in ["input_ids", "labels"]} for row in previewed]

        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, device_map="cpu", **quantizing)
        settings = {"max_steps": 600, "learning_rate": 2e-4, "warmup_steps": 18, "weight_decay": 0, "max_grad_norm": 1}
        settings |= {"gradient_accumulation_steps": 1, "save_steps": 300, "optim": "adamw_8bit"}
        expected = fit(f"{model}-trainer", base, 16, 64, tokens, [StopAfter303], **settings)
        losses, told = train(f"{model}-run", **spec | {"resume_from": f"{model}-trainer/checkpoint-300"})
        assert min(losses) == 301 and told.count("warning") == 1, told
        steps = [301, 302, 303]
        report(f"{name}, the example after step 300", [losses[s] for s in steps], [expected[s] for s in steps], 1e-3)


class MakesAFile:
    def __reduce__(self):
        return open, ("made-by-the-pickle", "w")


def pytorch_files_are_the_same_model():
    model = FIXTURES / "llama"
    tensors = load_file(model / "model.safetensors")
    # Views that are transposed or start inside their storage, a parameter, and a tied head.
    for name in tensors:
        if "q_proj.weight" in name:
            tensors[name] = tensors[name].t().contiguous().t()
        elif "up_proj.weight" in name:
            tensors[name] = torch.cat([tensors[name]] * 2)[len(tensors[name]) :]
        elif "norm" in name:
            tensors[name] = torch.nn.Parameter(tensors[name])
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]

    whole, old, sharded = (copy_without_weights(model, name) for name in ["whole", "old", "sharded"])
    torch.save(tensors | {"extra": MakesAFile()}, whole / "pytorch_model.bin")
    torch.save(tensors, old / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    shards = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({name: tensors[name] for name in tensors if shards[name] == shard}, sharded / shard)
    (sharded / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    adapter = copy_without_weights(model / "start", "pickled-adapter")
    torch.save(load_file(model / "start/adapter_model.safetensors"), adapter / "adapter_model.bin")

    steps = {"hyperparameters": {"max_steps": 2}}
    expected, _ = train("safetensors", model=model, init_adapter=model / "start", **steps)
    merged = load_file(export(model / "start", model, "merged", "merged") / "model.safetensors")
    for folder in [whole, old, sharded]:
        assert train(f"{folder}-run", model=folder, init_adapter=adapter, **steps)[0] == expected
        exported = load_file(export(adapter, folder, "merged", f"{folder}-merged") / "model.safetensors")
        assert all(torch.equal(exported[name], merged[name]) for name in merged)
    assert not Path("made-by-the-pickle").exists()

    for folder in [whole, old]:
        file = folder / "pytorch_model.bin"
        file.write_bytes(file.read_bytes()[:-1000])
        told = run(BINARY, "export", adapter, "--model", folder, "--output", "cut", succeeds=False).stderr
        assert "pytorch_model.bin" in told and "cut short" in told, told
    print("PyTorch's files are the same model")


pytorch_files_are_the_same_model()
continuing_gives_the_trainers_own_losses()
what_is_not_carried_over_is_said()
the_phi_3_example_goes_on_from_the_trainers_step_300()
