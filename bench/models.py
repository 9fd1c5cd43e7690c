"""Models with random weights, made from a config alone, and a byte-level tokenizer for them."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

Config = dict[str, Any]

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def shape(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> Config:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


def gpt2_shape(hidden: int, mlp: int, layers: int, heads: int, vocabulary: int) -> Config:
    return {"n_embd": hidden, "n_inner": mlp, "n_layer": layers, "n_head": heads, "vocab_size": vocabulary}


def llama3_rope(original_context: int) -> Config:
    return {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": original_context,
    }


# No size is a multiple of a tile, and between them they use every switch of the decoder.
TINY: dict[str, Config] = {
    "llama": {
        "model_type": "llama",
        **shape(56, 88, 3, 4, 2, 301),
        "head_dim": 24,
        "max_position_embeddings": 2048,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": llama3_rope(64),
    },
    "phi3": {
        "model_type": "phi3",
        **shape(128, 72, 2, 2, 1, 301),
        "max_position_embeddings": 2048,
        "original_max_position_embeddings": 64,
        "sliding_window": 37,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1 + i / 48 for i in range(24)],
            "long_factor": [1.5 + i / 4 for i in range(24)],
        },
    },
    "qwen3": {
        "model_type": "qwen3",
        **shape(40, 88, 2, 2, 1, 301),
        "head_dim": 80,
        "max_position_embeddings": 2048,
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1000000.0, "factor": 2.0},
    },
    "mistral": {"model_type": "mistral", **shape(48, 72, 2, 2, 1, 301), "sliding_window": 29},
    "qwen2": {
        "model_type": "qwen2",
        **shape(48, 56, 2, 2, 1, 301),
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "gemma3": {
        "model_type": "gemma3_text",
        **shape(40, 56, 3, 2, 1, 301),
        "head_dim": 24,
        "max_position_embeddings": 2048,
        "query_pre_attn_scalar": 37,
        "sliding_window": 19,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1000000.0, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
        },
    },
    "phi": {
        "model_type": "phi",
        **shape(48, 72, 2, 2, 2, 301),
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.34},
    },
    # Shorter than the rows that it trains on, and with a number of heads that is no power of two.
    "mpt": {"model_type": "mpt", "d_model": 48, "n_heads": 3, "n_layers": 2, "vocab_size": 301, "max_seq_len": 64},
    "gpt_bigcode": {"model_type": "gpt_bigcode", **gpt2_shape(48, 72, 2, 2, 301), "n_positions": 512},
    "gpt2": {
        "model_type": "gpt2",
        **gpt2_shape(48, 72, 2, 2, 301),
        "n_positions": 256,
        "scale_attn_by_inverse_layer_idx": True,
    },
}

# Checkpoints that bitsandbytes has quantized: the model, whether its scales are quantized too, and what it skips.
READY_4BIT: dict[str, tuple[str, bool, list[str]]] = {
    "mistral-4bit": ("mistral", True, ["lm_head", "model.layers.0.mlp.down_proj", "model.layers.1.self_attn.k_proj"]),
    "gpt2-4bit": ("gpt2", False, ["lm_head"]),
}

# The shapes of published models.
FULL_SIZE: dict[str, Config] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        **shape(1024, 3072, 28, 16, 8, 151936),
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "phi-3-mini": {"model_type": "phi3", **shape(3072, 8192, 32, 32, 32, 32064), "sliding_window": 2047},
    "llama-3.1-8b": {
        "model_type": "llama",
        **shape(4096, 14336, 32, 32, 8, 128256),
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": llama3_rope(8192),
    },
}


def write_tokenizer(folder: Path) -> None:
    """Three special tokens, then one token for each byte."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def write_model(settings: Config, folder: Path, device: str = "cpu") -> None:
    """Norm weights and biases are random too, so that ignoring one shows."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    # Gemma adds one to its norms' weights.
    unit = 0.0 if config.model_type == "gemma3_text" else 1.0
    with torch.device(device), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            if "norm" in name or ".ln_" in name:
                centre = unit if name.endswith("weight") else 0.0
                parameter.uniform_(centre - 0.5, centre + 0.5)
            else:
                parameter.normal_(0, 0.7 * config.hidden_size**-0.5)
    save(model, folder)


def write_4bit(source: Path, double: bool, skipped: list[str], folder: Path) -> None:
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double, llm_int8_skip_modules=skipped
    )
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=settings, dtype=torch.float32, device_map="cpu"
    )
    save(model, folder)


def save(model: Any, folder: Path) -> None:
    model.save_pretrained(folder, max_shard_size="5GB")
    (folder / "generation_config.json").unlink()
    write_tokenizer(folder)
