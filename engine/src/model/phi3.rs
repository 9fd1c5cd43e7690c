use luthier_spec::Finding;
use serde_json::json;

use super::config::Config;
use super::{Architecture, Rotary};

/// Phi-3's files hold fused projections, and PEFT gives each one adapter.
pub fn describe(config: Config) -> Result<Architecture, Finding> {
    let config = config.with_defaults(json!({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}));
    let model = config.common()?;
    let paths = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"];
    Ok(Architecture {
        rotary: Rotary::describe(&config, &model)?,
        windows: vec![config.sliding_window()?; model.layers()],
        modules: model.fused_modules(paths, 2 * model.mlp_width, false),
        ..model
    })
}
