use luthier_spec::Finding;
use serde_json::{Value, json};

use super::config::Config;
use super::llama::{self, Biases};
use super::{Architecture, Names, Norms, Rotary};

const NAMES: Names = Names {
    mlp_norm: Some("pre_feedforward_layernorm"),
    head_norms: Some(Names::HEAD_NORMS),
    output_norms: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
    ..Names::LLAMA
};

/// The language model of a Gemma 3 that also sees. Its vision tower is never read.
pub fn describe_multimodal(config: Config) -> Result<Architecture, Finding> {
    let mut outer = json!({});
    for name in ["model_type", "dtype", "torch_dtype", "quantization_config", "tie_word_embeddings"] {
        if let Some(value) = config.optional::<Value>(name)? {
            outer[name] = value;
        }
    }
    let model = describe(Config::new(outer).with_defaults(config.required("text_config")?))?;
    Ok(Architecture { names: Names { root: "model.language_model", ..model.names }, ..model })
}

pub fn describe(config: Config) -> Result<Architecture, Finding> {
    // The published configs leave out whatever has its default.
    let config = config.spelled(&[("hidden_act", "hidden_activation")]).with_defaults(json!({
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "rope_local_base_freq": 10_000,
        "rope_theta": 1_000_000,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": true,
        "vocab_size": 262_208,
    }));
    config.require(json!({
        "attn_logit_softcapping": null,
        "final_logit_softcapping": null,
        "use_bidirectional_attention": false,
    }))?;
    let bias = config.flag("attention_bias")?;
    let model = llama::with_modules(&config, Biases { qkv: bias, out: bias, mlp: false })?;
    let pattern = config.optional_size("sliding_window_pattern")?.unwrap_or(6);
    let sliding = config.sliding_layers(model.layers(), |layer| !(layer + 1).is_multiple_of(pattern))?;

    let local = Config::new(json!({
        "rope_theta": config.required::<f32>("rope_local_base_freq")?,
        "rope_parameters": config.section("rope_parameters")?.optional::<Value>("sliding_attention")?,
    }));
    let model = Architecture {
        names: NAMES,
        norm: Norms::RmsFromZero,
        embedding_scale: (model.width as f32).sqrt(),
        overflows_f16: true,
        window_rotary: Some(Rotary::describe(&local, &model)?),
        attention_scales: vec![config.required::<f32>("query_pre_attn_scalar")?.sqrt().recip(); model.layers()],
        ..model
    };
    Ok(model.with_window(config.sliding_window()?, &sliding))
}
