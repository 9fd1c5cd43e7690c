//! Checkpoints that bitsandbytes has already quantized to 4 bits.

use luthier_spec::Finding;
use serde_json::Value;

use super::config::{Config, unsupported};

const INSTEAD: &str = "f32, bf16 or f16 weights, or bitsandbytes' nf4";

#[derive(Clone, Debug, PartialEq)]
pub struct Ready4Bit {
    /// Whether the scales are quantized too.
    pub double: bool,
    /// Modules, or groups of them, whose weights were left as they were.
    skipped: Vec<String>,
}

impl Ready4Bit {
    pub(super) fn describe(config: &Config) -> Result<Option<Self>, Finding> {
        let Some(settings) = config.optional::<Value>("quantization_config")?.map(Config::new) else { return Ok(None) };
        let refuse = |how: &str| Err(unsupported(format!("quantized weights ({how})"), INSTEAD));
        // The first releases wrote no method, there being only one.
        if let Some(method) = settings.optional::<String>("quant_method")?.filter(|method| method != "bitsandbytes") {
            return refuse(&method);
        }
        if !settings.flag("load_in_4bit")? {
            return refuse("bitsandbytes' 8 bits");
        }
        match settings.optional::<String>("bnb_4bit_quant_type")?.as_deref().unwrap_or("fp4") {
            "nf4" => Ok(Some(Self {
                double: settings.flag("bnb_4bit_use_double_quant")?,
                skipped: settings.optional("llm_int8_skip_modules")?.unwrap_or_default(),
            })),
            other => refuse(other),
        }
    }

    /// An entry names a module by any run of the parts of its path, in either nesting of a multimodal model.
    pub fn skips(&self, path: &str) -> bool {
        let parts = |path: &str| format!(".{}.", path.replace("language_model.model", "model.language_model"));
        self.skipped.iter().any(|entry| parts(path).contains(&parts(entry)))
    }
}
