use luthier_spec::Finding;
use serde_json::json;

use super::config::Config;
use super::{Architecture, Module, Names, Norms, PerProjection, Rotary, llama};

/// phi-1, phi-1.5 and phi-2.
pub fn describe(config: Config) -> Result<Architecture, Finding> {
    let config = config.spelled(&[("rms_norm_eps", "layer_norm_eps")]).with_defaults(json!({
        "hidden_act": "gelu_new",
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "partial_rotary_factor": 0.5,
    }));
    config.require(json!({"qk_layernorm": false}))?;
    let model = config.common()?;
    let one = |path, outputs| vec![Module { path, outputs, bias: true }];
    Ok(Architecture {
        names: Names { mlp_norm: None, final_norm: "final_layernorm", ..Names::LLAMA },
        norm: Norms::Layer { bias: true },
        head_bias: true,
        rotary: Rotary::describe(&config, &model)?,
        modules: PerProjection([
            llama::separate_qkv(&model, true),
            one("self_attn.dense", model.width),
            one("mlp.fc1", model.mlp_width),
            one("mlp.fc2", model.width),
        ]),
        ..model
    })
}
