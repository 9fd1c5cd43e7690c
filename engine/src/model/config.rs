//! `config.json`, and the part of it that all architectures share.

use std::num::NonZeroU32;
use std::path::Path;

use luthier_kernels::{DType, Nonlinearity};
use luthier_spec::Finding;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Architecture, Names, Norms, PerProjection, Ready4Bit, Rotary};

const FILE: &str = "config.json";
/// Far above any published model, and low enough that no product of sizes overflows.
const MAX_SIZE: u32 = 1 << 24;
const MAX_LAYERS: usize = 1024;

pub fn invalid(cause: impl std::fmt::Display) -> Finding {
    let remedy = "Name a model in the transformers format, or download it again.";
    Finding::error("invalid_model", format!("the model cannot be read: {cause}"), remedy).param("model").file(FILE)
}

pub fn unsupported(what: String, instead: &str) -> Finding {
    let message = format!("the model has {what}, which Luthier does not implement");
    Finding::error("unsupported_model", message, format!("Choose a model with {instead}.")).param("model").file(FILE)
}

/// Llama's name for a field, and an architecture's own.
pub type Spelling = &'static [(&'static str, &'static str)];

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

#[derive(Clone)]
pub struct Config {
    fields: Value,
    spelling: Spelling,
}

impl Config {
    pub fn new(fields: Value) -> Self {
        Self { fields, spelling: &[] }
    }

    pub fn read(model_dir: &Path) -> Result<Self, Finding> {
        let text = std::fs::read(model_dir.join(FILE)).map_err(invalid)?;
        serde_json::from_slice(&text).map(Self::new).map_err(invalid)
    }

    pub fn spelled(self, spelling: Spelling) -> Self {
        Self { spelling, ..self }
    }

    /// With what transformers assumes where the file is silent. A null is not silence.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        if let (Some(fields), Value::Object(defaults)) = (self.fields.as_object_mut(), defaults) {
            for (name, value) in defaults {
                fields.entry(name).or_insert(value);
            }
        }
        self
    }

    /// An object within this one, which is empty if there is none.
    pub fn section(&self, name: &str) -> Result<Self, Finding> {
        Ok(Self::new(Value::Object(self.optional(name)?.unwrap_or_default())))
    }

    fn own_name<'a>(&self, name: &'a str) -> &'a str {
        let own = self.spelling.iter().find(|(common, _)| *common == name && self.fields.get(name).is_none());
        own.map_or(name, |(_, own)| own)
    }

    /// A field that is absent or null is None.
    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Finding> {
        let name = self.own_name(name);
        let value = self.fields.get(name).filter(|value| !value.is_null());
        value.map(|value| T::deserialize(value).map_err(|error| invalid(format!("{name}: {error}")))).transpose()
    }

    fn missing(&self, name: &str) -> Finding {
        invalid(format!("{} is missing", self.own_name(name)))
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T, Finding> {
        self.optional(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn flag(&self, name: &str) -> Result<bool, Finding> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    pub fn optional_size(&self, name: &str) -> Result<Option<usize>, Finding> {
        match self.optional::<NonZeroU32>(name)?.map(NonZeroU32::get) {
            Some(size) if size > MAX_SIZE => {
                Err(invalid(format!("{} is {size}, above {MAX_SIZE}", self.own_name(name))))
            }
            size => Ok(size.map(|size| size as usize)),
        }
    }

    pub fn size(&self, name: &str) -> Result<usize, Finding> {
        self.optional_size(name)?.ok_or_else(|| self.missing(name))
    }

    /// Refuses any of these settings that the file gives another value.
    pub fn require(&self, settings: Value) -> Result<(), Finding> {
        for (name, wanted) in settings.as_object().into_iter().flatten() {
            // 1 and 1.0 are one number.
            let differs = |value: &Value| value != wanted && value.as_f64().is_none_or(|v| Some(v) != wanted.as_f64());
            if let Some(value) = self.optional::<Value>(name)?.filter(differs) {
                return Err(unsupported(format!("`{name}: {value}`"), &format!("`{name}: {wanted}`")));
            }
        }
        Ok(())
    }

    pub fn sliding_window(&self) -> Result<Option<u32>, Finding> {
        Ok(self.optional("sliding_window")?.map(NonZeroU32::get))
    }

    /// Whether each layer has the window, by `layer_types` or else by the architecture's older rule.
    pub fn sliding_layers(&self, layers: usize, rule: impl Fn(usize) -> bool) -> Result<Vec<bool>, Finding> {
        let Some(types) = self.optional::<Vec<LayerType>>("layer_types")? else {
            return Ok((0..layers).map(rule).collect());
        };
        if types.len() != layers {
            return Err(invalid("layer_types does not have num_hidden_layers entries"));
        }
        Ok(types.iter().map(|kind| *kind == LayerType::SlidingAttention).collect())
    }

    fn stored_type(&self) -> Result<DType, Finding> {
        Ok(match self.optional::<String>("dtype")?.or(self.optional("torch_dtype")?).as_deref() {
            Some("bfloat16") => DType::Bf16,
            Some("float16") => DType::F16,
            _ => DType::F32,
        })
    }

    fn activation(&self) -> Result<Nonlinearity, Finding> {
        match self.optional::<String>("hidden_act")?.as_deref().unwrap_or("silu") {
            "silu" | "swish" => Ok(Nonlinearity::Silu),
            "gelu" | "gelu_python" => Ok(Nonlinearity::Gelu),
            "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => {
                Ok(Nonlinearity::GeluTanh)
            }
            other => Err(unsupported(format!("the activation `{other}`"), "silu or gelu")),
        }
    }

    /// A decoder in Llama's style, with full attention, and as yet no positions or modules.
    pub fn common(&self) -> Result<Architecture, Finding> {
        self.require(json!({"is_causal": true}))?;
        let layers = self.size("num_hidden_layers")?;
        if layers > MAX_LAYERS {
            return Err(unsupported(format!("{layers} layers"), &format!("{MAX_LAYERS} or fewer")));
        }
        let width = self.size("hidden_size")?;
        let query_heads = self.size("num_attention_heads")?;
        let head_size = self.optional_size("head_dim")?.unwrap_or(width / query_heads);
        Ok(Architecture {
            kind: self.required("model_type")?,
            names: Names::LLAMA,
            vocabulary: self.size("vocab_size")?,
            context: self.size("max_position_embeddings")?,
            width,
            mlp_width: self.optional_size("intermediate_size")?.unwrap_or(4 * width),
            query_heads,
            kv_heads: self.optional_size("num_key_value_heads")?.unwrap_or(query_heads),
            head_size,
            norm: Norms::Rms,
            norm_epsilon: self.required("rms_norm_eps")?,
            activation: self.activation()?,
            embedding_scale: 1.0,
            tied_head: self.flag("tie_word_embeddings")?,
            head_bias: false,
            stored: self.stored_type()?,
            transposed: false,
            ready_4bit: Ready4Bit::describe(self)?,
            overflows_f16: false,
            rotary: Rotary::NONE,
            window_rotary: None,
            slopes: None,
            windows: vec![None; layers],
            attention_scales: vec![(head_size as f32).sqrt().recip(); layers],
            modules: PerProjection::default(),
        })
    }
}
