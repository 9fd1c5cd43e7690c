use luthier_spec::Finding;
use serde_json::json;

use super::Architecture;
use super::config::Config;
use super::llama::{self, Biases};

pub fn describe(config: Config) -> Result<Architecture, Finding> {
    let config = config.with_defaults(json!({
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    }));
    let model = llama::with_modules(&config, Biases::default())?;
    // transformers loads a Mistral that has `layer_types` as a Ministral, which honours them.
    let sliding = config.sliding_layers(model.layers(), |_| true)?;
    Ok(model.with_window(config.sliding_window()?, &sliding))
}
