use luthier_kernels::Nonlinearity;
use luthier_spec::Finding;
use serde_json::json;

use super::config::{Config, Spelling, unsupported};
use super::{Architecture, Names, Norms};

const SPELLING: Spelling = &[
    ("hidden_size", "d_model"),
    ("max_position_embeddings", "max_seq_len"),
    ("num_attention_heads", "n_heads"),
    ("num_hidden_layers", "n_layers"),
    ("rms_norm_eps", "layer_norm_epsilon"),
];

const NAMES: Names = Names {
    root: "transformer",
    embedding: "wte",
    layers: "blocks",
    attention_norm: "norm_1",
    mlp_norm: Some("norm_2"),
    final_norm: "norm_f",
    ..Names::LLAMA
};
const MODULES: [&str; 4] = ["attn.Wqkv", "attn.out_proj", "ffn.up_proj", "ffn.down_proj"];
const ALIBI_BIAS_MAX: usize = 8;

/// MPT's own code has settings that transformers reads and ignores. An adapter would mean one thing to each, so they
/// are refused.
pub fn describe(config: Config) -> Result<Architecture, Finding> {
    let defaults = json!({"layer_norm_epsilon": 1e-5, "max_seq_len": 2048, "tie_word_embeddings": true});
    let config = config.spelled(SPELLING).with_defaults(defaults);
    config.require(
        json!({"expansion_ratio": 4, "final_logit_softcapping": null, "logit_scale": null, "no_bias": true}),
    )?;
    config.section("ffn_config")?.require(json!({"ffn_act_fn": null, "ffn_type": "mptmlp"}))?;
    let attention = config.section("attn_config")?;
    attention.require(json!({
        "alibi": true,
        "alibi_bias_max": ALIBI_BIAS_MAX,
        "attn_logit_softcapping": null,
        "attn_type": "multihead_attention",
        "clip_qkv": null,
        "prefix_lm": false,
        "qk_gn": false,
        "qk_ln": false,
        "rope": false,
        "sliding_window_size": -1,
    }))?;
    if let Some(kind) = config.optional::<String>("norm_type")?.filter(|kind| !kind.ends_with("layernorm")) {
        return Err(unsupported(format!("`norm_type: {kind}`"), "`norm_type: layernorm`"));
    }
    let mut model = config.common()?;
    if let Some(scale) = attention.optional("softmax_scale")? {
        model.attention_scales.fill(scale);
    }
    Ok(Architecture {
        names: NAMES,
        norm: Norms::Layer { bias: false },
        activation: Nonlinearity::Gelu,
        slopes: Some(slopes(model.query_heads)),
        modules: model.fused_modules(MODULES, model.mlp_width, false),
        ..model
    })
}

/// A geometric series for the next power of two. Fewer heads take its odd terms, then its even ones.
fn slopes(heads: usize) -> Vec<f32> {
    let terms = heads.next_power_of_two();
    let slope = |term: usize| (-((term + 1) as f32) * ALIBI_BIAS_MAX as f32 / terms as f32).exp2();
    if terms == heads {
        return (0..terms).map(slope).collect();
    }
    (1..terms).step_by(2).chain((0..terms).step_by(2)).take(heads).map(slope).collect()
}
