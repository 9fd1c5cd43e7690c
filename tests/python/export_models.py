"""Runs Luthier's exports in transformers and in llama.cpp, beside the base model with the adapter in PEFT."""

import json
import shutil
from pathlib import Path

import numpy
import torch
from interchange import FIXTURES, REPOSITORY, export, load, report, run, train
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoTokenizer, MistralConfig, MistralForCausalLM
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

TOKENIZERS = REPOSITORY / "data/tests/fixtures"
TOKENS = torch.arange(3, 300, 7)
# Shorter than the fixtures' windows.
PROMPT = "A luthier's spruce"
TEXT = "The top isn't maple.\n\n   Größe 44150: tune(string) 弦 🎻"

torch.set_grad_enabled(False)


def logits(model, tokens=TOKENS):
    return model.eval()(tokens[None]).logits[0]


def with_adapter(model, adapter):
    return PeftModel.from_pretrained(load(model), adapter)


def merges_give_the_same_logits():
    """The adapters' alpha is not their rank. Some models are tied, some transposed, some in 4 bits."""
    train("nf4", model=FIXTURES / "llama", quantization="nf4", hyperparameters={"max_steps": 3, "learning_rate": 0.01})
    cases = {adapter.parent.name: (adapter.parent, adapter) for adapter in sorted(FIXTURES.glob("*/start"))}
    for name, (model, adapter) in (cases | {"trained-in-nf4": (FIXTURES / "llama", Path("nf4/adapter"))}).items():
        expected = logits(with_adapter(model, adapter))
        assert (expected - logits(load(model))).abs().max() > 0.05, name
        report(f"{name}, merged logits", logits(load(export(adapter, model, "merged", name))), expected, 1e-4)

    whole = load_file("llama/model.safetensors")
    rounded = load_file(export(*reversed(cases["llama"]), "merged_bf16", "bf16") / "model.safetensors")
    assert rounded.keys() == whole.keys() and all(torch.equal(rounded[name], whole[name].bfloat16()) for name in whole)


def llama_cpp_logits(folder):
    """Gives the prompt's tokens, and the logits after them."""
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1]
    saving = ["--save-logits", "--logits-output-dir", folder]
    run("llama-debug", "--model", folder / "model.gguf", "--prompt", PROMPT, *exact, *saving)
    tokens = numpy.fromfile(folder / "llamacpp-model-tokens.bin", numpy.int32)
    return torch.tensor(tokens).long(), torch.tensor(numpy.fromfile(folder / "llamacpp-model.bin", numpy.float32))


def ggufs_give_the_same_logits():
    """Between them: biases, tied and untied heads, and llama3, linear and YaRN scaling."""
    for name in ["llama", "mistral", "qwen2", "qwen3", "mistral-4bit"]:
        model = FIXTURES / name
        tokens, actual = llama_cpp_logits(export(model / "start", model, "gguf_f16", f"{name}-gguf"))
        assert tokens.tolist() == Tokenizer.from_file(str(model / "tokenizer.json")).encode(PROMPT).ids
        report(f"{name}, GGUF f16 logits", actual, logits(with_adapter(model, model / "start"), tokens)[-1], 5e-3)


def wide_model():
    """Its rows are whole blocks of Q8_0, and its embedding is larger than any of the tokenizers."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = MistralForCausalLM(MistralConfig(vocab_size=1024, num_hidden_layers=2, sliding_window=256, **sizes))
    model.save_pretrained("wide")
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained("wide-adapter")


def with_tokenizer(name, files, **config):
    folder = Path(shutil.copytree("wide-adapter", name))
    for source, to in files.items():
        shutil.copy(source, folder / to)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def assert_same_tokens(adapter, text):
    gguf = export(adapter, "wide", "gguf_q8_0", f"{adapter}-gguf") / "model.gguf"
    printed = run("llama-tokenize", "--model", gguf, "--prompt", text, "--ids", "--no-bos", "--no-escape").stdout
    trained = AutoTokenizer.from_pretrained(export(adapter, "wide", "adapter", f"{adapter}-saved"))
    expected = trained.encode(text, add_special_tokens=False)
    assert json.loads(printed) == expected, (adapter, printed, expected)
    print(f"{adapter}: the same {len(expected)} tokens")


def vocabularies_give_the_same_tokens():
    wide_model()
    llama = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    pieces = {TOKENIZERS / "sentencepiece/bpe.model": "tokenizer.model"}
    for name, legacy in [("sentencepiece-legacy", True), ("sentencepiece", False)]:
        adapter = with_tokenizer(name, pieces, legacy=legacy, add_bos_token=True, **llama)
        assert_same_tokens(adapter, f"<s>User:\n{TEXT}</s>{TEXT}")
    added = {400: {"content": "<|endoftext|>"}, 401: {"content": "<|end|>", "rstrip": True}}
    flags = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False, "special": True}
    added = {index: flags | token for index, token in added.items()}
    phi_3 = with_tokenizer("phi-3", pieces, legacy=False, add_bos_token=True, added_tokens_decoder=added, **llama)
    assert_same_tokens(phi_3, f"<s>{TEXT}<|end|>\n{TEXT}")

    def split(pattern):
        return [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]

    for name, steps, whole_words in [
        ("gpt-2", [pre_tokenizers.ByteLevel(False)], False),
        ("smollm", [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)], False),
        ("llama-3", split(TikTokenConverter().pattern), True),
        ("qwen-2", split(PRETOKENIZE_REGEX), False),
    ]:
        adapter = with_tokenizer(name, {}, tokenizer_class="PreTrainedTokenizerFast", eos_token="<|im_end|>")
        tokenizer = Tokenizer.from_file(str(TOKENIZERS / "byte_level/tokenizer.json"))
        tokenizer.pre_tokenizer, tokenizer.model.ignore_merges = pre_tokenizers.Sequence(steps), whole_words
        tokenizer.save(str(adapter / "tokenizer.json"))
        assert_same_tokens(adapter, f"{TEXT}<|im_end|>{TEXT}")

    tokens, actual = llama_cpp_logits(Path("sentencepiece-gguf"))
    assert tokens[0] == 1, "llama.cpp adds BOS"
    report("GGUF q8_0 logits", actual, logits(with_adapter("wide", "wide-adapter"), tokens)[-1], 0.03)


merges_give_the_same_logits()
ggufs_give_the_same_logits()
vocabularies_give_the_same_tokens()
