//! GPT-2, and StarCoder, which is GPT-2 with one head of keys and values.

use luthier_spec::Finding;
use serde_json::json;

use super::config::{Config, Spelling};
use super::{Architecture, Names, Norms};

const SPELLING: Spelling = &[
    ("hidden_act", "activation_function"),
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("max_position_embeddings", "n_positions"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("rms_norm_eps", "layer_norm_epsilon"),
];

const NAMES: Names = Names {
    root: "transformer",
    embedding: "wte",
    positions: Some("wpe"),
    layers: "h",
    attention_norm: "ln_1",
    mlp_norm: Some("ln_2"),
    final_norm: "ln_f",
    ..Names::LLAMA
};

pub fn describe(config: Config) -> Result<Architecture, Finding> {
    let by_depth = config.flag("scale_attn_by_inverse_layer_idx")?;
    let mut model = describe_either(config, false)?;
    if by_depth {
        model.attention_scales.iter_mut().zip(1..).for_each(|(scale, depth)| *scale /= depth as f32);
    }
    Ok(Architecture { transposed: true, ..model })
}

pub fn describe_bigcode(config: Config) -> Result<Architecture, Finding> {
    // Without it, the fused projection interleaves queries, keys and values head by head.
    config.require(json!({"multi_query": true}))?;
    describe_either(config, true)
}

fn describe_either(config: Config, multi_query: bool) -> Result<Architecture, Finding> {
    let config = config.spelled(SPELLING).with_defaults(json!({
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "n_positions": 1024,
        "scale_attn_weights": true,
        "tie_word_embeddings": true,
    }));
    config.require(json!({"add_cross_attention": false}))?;
    let mut model = config.common()?;
    model.kv_heads = if multi_query { 1 } else { model.query_heads };
    if !config.flag("scale_attn_weights")? {
        model.attention_scales.fill(1.0);
    }
    let modules = model.fused_modules(["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"], model.mlp_width, true);
    Ok(Architecture { names: NAMES, norm: Norms::Layer { bias: true }, modules, ..model })
}
