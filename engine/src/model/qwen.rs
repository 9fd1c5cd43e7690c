use luthier_spec::Finding;
use serde_json::json;

use super::config::Config;
use super::llama::{self, Biases};
use super::{Architecture, Names};

pub fn describe_2(config: Config) -> Result<Architecture, Finding> {
    describe(config, Biases { qkv: true, ..Biases::default() })
}

pub fn describe_3(config: Config) -> Result<Architecture, Finding> {
    let bias = config.flag("attention_bias")?;
    let model = describe(config.with_defaults(json!({"head_dim": 128})), Biases { qkv: bias, out: bias, mlp: false })?;
    Ok(Architecture { names: Names { head_norms: Some(Names::HEAD_NORMS), ..model.names }, ..model })
}

fn describe(config: Config, biases: Biases) -> Result<Architecture, Finding> {
    let config = config.with_defaults(json!({
        "max_position_embeddings": 32_768,
        "max_window_layers": 28,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    }));
    let model = llama::with_modules(&config, biases)?;
    let window = if config.flag("use_sliding_window")? { config.sliding_window()? } else { None };
    let first_sliding: usize = config.required("max_window_layers")?;
    let sliding = config.sliding_layers(model.layers(), |layer| layer >= first_sliding)?;
    Ok(model.with_window(window, &sliding))
}
