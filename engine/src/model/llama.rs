use luthier_spec::Finding;
use serde_json::json;

use super::config::Config;
use super::{Architecture, Module, PerProjection, Rotary};

pub fn describe(config: Config) -> Result<Architecture, Finding> {
    let config = config.with_defaults(json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}));
    let attention = config.flag("attention_bias")?;
    with_modules(&config, Biases { qkv: attention, out: attention, mlp: config.flag("mlp_bias")? })
}

#[derive(Default)]
pub struct Biases {
    pub qkv: bool,
    pub out: bool,
    pub mlp: bool,
}

/// Rotary positions and seven separate modules, as most architectures have them.
pub fn with_modules(config: &Config, biases: Biases) -> Result<Architecture, Finding> {
    let model = config.common()?;
    let mlp = |path, outputs| Module { path, outputs, bias: biases.mlp };
    let modules = PerProjection([
        separate_qkv(&model, biases.qkv),
        vec![Module { path: "self_attn.o_proj", outputs: model.width, bias: biases.out }],
        vec![mlp("mlp.gate_proj", model.mlp_width), mlp("mlp.up_proj", model.mlp_width)],
        vec![mlp("mlp.down_proj", model.width)],
    ]);
    Ok(Architecture { rotary: Rotary::describe(config, &model)?, modules, ..model })
}

pub fn separate_qkv(model: &Architecture, bias: bool) -> Vec<Module> {
    vec![
        Module { path: "self_attn.q_proj", outputs: model.query_width(), bias },
        Module { path: "self_attn.k_proj", outputs: model.kv_width(), bias },
        Module { path: "self_attn.v_proj", outputs: model.kv_width(), bias },
    ]
}
