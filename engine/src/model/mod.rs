//! One decoder, described by data. An architecture is a small file that maps `config.json` onto the description.

mod config;
mod gemma3;
mod gpt2;
mod llama;
mod mistral;
mod mpt;
mod names;
mod phi;
mod phi3;
mod quantized;
mod qwen;
mod rope;
mod settings;
mod weights;

use std::ops::{Index, IndexMut};
use std::path::Path;

use luthier_kernels::{AttentionShape, DType, Nonlinearity};
use luthier_spec::Finding;
use serde_json::{Value, json};

pub use names::Names;
pub use quantized::Ready4Bit;
pub use rope::{Rotary, Scaling};
pub use weights::{Listed, ModelFiles, TensorSource};

use config::Config;

type Describe = fn(Config) -> Result<Architecture, Finding>;

/// By `model_type`.
const ARCHITECTURES: [(&str, Describe); 11] = [
    ("gemma3", gemma3::describe_multimodal),
    ("gemma3_text", gemma3::describe),
    ("gpt2", gpt2::describe),
    ("gpt_bigcode", gpt2::describe_bigcode),
    ("llama", llama::describe),
    ("mistral", mistral::describe),
    ("mpt", mpt::describe),
    ("phi", phi::describe),
    ("phi3", phi3::describe),
    ("qwen2", qwen::describe_2),
    ("qwen3", qwen::describe_3),
];

/// The four products of a layer, in the order that they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Projection {
    Qkv,
    Out,
    /// Without the gate, in a plain MLP.
    GateUp,
    Down,
}

impl Projection {
    pub const ALL: [Self; 4] = [Self::Qkv, Self::Out, Self::GateUp, Self::Down];
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PerProjection<T>(pub [T; 4]);

impl<T> PerProjection<T> {
    pub fn from_fn(make: impl FnMut(Projection) -> T) -> Self {
        Self(Projection::ALL.map(make))
    }
}

impl<T> Index<Projection> for PerProjection<T> {
    type Output = T;

    fn index(&self, projection: Projection) -> &T {
        &self.0[projection as usize]
    }
}

impl<T> IndexMut<Projection> for PerProjection<T> {
    fn index_mut(&mut self, projection: Projection) -> &mut T {
        &mut self.0[projection as usize]
    }
}

/// A linear module as the model's files and PEFT name it. A projection stacks one or more.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    /// Within a layer, such as `self_attn.q_proj`.
    pub path: &'static str,
    pub outputs: usize,
    pub bias: bool,
}

impl Module {
    /// What `target_modules` calls it.
    pub fn name(&self) -> &'static str {
        self.path.rsplit('.').next().unwrap_or(self.path)
    }
}

/// The kind of all of a model's norms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Norms {
    Rms,
    /// The files hold each weight less one.
    RmsFromZero,
    Layer {
        bias: bool,
    },
}

/// A pre-norm decoder.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    /// The config's `model_type`.
    pub kind: String,
    pub names: Names,
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub norm: Norms,
    pub norm_epsilon: f32,
    pub activation: Nonlinearity,
    pub embedding_scale: f32,
    pub tied_head: bool,
    pub head_bias: bool,
    /// The type of the weights, if the config is right about it.
    pub stored: DType,
    /// Whether the files hold the layers' weights as `[inputs, outputs]`.
    pub transposed: bool,
    pub ready_4bit: Option<Ready4Bit>,
    /// Whether the published models have activations beyond f16's range.
    pub overflows_f16: bool,
    pub rotary: Rotary,
    /// For the layers that have a window, if theirs is another.
    pub window_rotary: Option<Rotary>,
    /// ALiBi's, for each head.
    pub slopes: Option<Vec<f32>>,
    /// Each layer's attention window, and so the number of layers.
    pub windows: Vec<Option<u32>>,
    pub attention_scales: Vec<f32>,
    pub modules: PerProjection<Vec<Module>>,
}

impl Architecture {
    pub fn read(model_dir: &Path) -> Result<Self, Finding> {
        Self::describe(Config::read(model_dir)?)
    }

    pub fn from_json(config: Value) -> Result<Self, Finding> {
        Self::describe(Config::new(config))
    }

    fn describe(config: Config) -> Result<Self, Finding> {
        let kind: String = config.required("model_type")?;
        let Some((_, describe)) = ARCHITECTURES.into_iter().find(|(name, _)| *name == kind) else {
            let known = format!("one of these: {}", ARCHITECTURES.map(|(name, _)| name).join(", "));
            return Err(config::unsupported(format!("the architecture `{kind}`"), &known));
        };
        let architecture = describe(config)?;
        architecture.check_sizes()?;
        Ok(architecture)
    }

    fn with_window(self, window: Option<u32>, sliding: &[bool]) -> Self {
        Self { windows: sliding.iter().map(|&sliding| window.filter(|_| sliding)).collect(), ..self }
    }

    /// One module for each projection.
    fn fused_modules(&self, paths: [&'static str; 4], gate_up: usize, bias: bool) -> PerProjection<Vec<Module>> {
        let outputs = [self.query_width() + 2 * self.kv_width(), self.width, gate_up, self.width];
        PerProjection(std::array::from_fn(|index| vec![Module { path: paths[index], outputs: outputs[index], bias }]))
    }

    /// The kernels move eight features at a time.
    fn check_sizes(&self) -> Result<(), Finding> {
        let sizes = [("hidden_size", self.width), ("intermediate_size", self.mlp_width), ("head_dim", self.head_size)];
        if let Some((name, size)) = sizes.into_iter().find(|&(_, size)| size == 0 || size % 8 != 0) {
            return Err(config::unsupported(format!("a {name} of {size}"), "a multiple of 8"));
        }
        if self.head_size > 256 {
            return Err(config::unsupported(format!("a head_dim of {}", self.head_size), "256 or less"));
        }
        if !self.query_heads.is_multiple_of(self.kv_heads) {
            return Err(config::invalid("num_attention_heads is not a multiple of num_key_value_heads"));
        }
        Ok(())
    }

    /// The settings that the weights' own shapes do not give away. Checkpoints store this, so its form is fixed.
    pub fn identity(&self) -> Value {
        let basic = json!([self.query_heads, self.kv_heads, self.norm_epsilon, self.windows, self.rotary.identity()]);
        if ["llama", "phi3", "qwen3"].contains(&self.kind.as_str()) && self.activation == Nonlinearity::Silu {
            return basic;
        }
        let window_rotary = self.window_rotary.as_ref().map(Rotary::identity);
        json!([basic, self.kind, self.activation as u8, self.attention_scales, window_rotary])
    }

    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    pub fn query_width(&self) -> usize {
        self.query_heads * self.head_size
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    pub fn is_parallel(&self) -> bool {
        self.names.mlp_norm.is_none()
    }

    pub fn attention(&self, layer: usize) -> AttentionShape {
        let Self { query_heads, kv_heads, head_size, .. } = *self;
        AttentionShape {
            query_heads,
            kv_heads,
            head_size,
            scale: self.attention_scales[layer],
            window: self.windows[layer],
        }
    }

    pub fn inputs(&self, projection: Projection) -> usize {
        match projection {
            Projection::Qkv | Projection::GateUp => self.width,
            Projection::Out => self.query_width(),
            Projection::Down => self.mlp_width,
        }
    }

    pub fn outputs(&self, projection: Projection) -> usize {
        self.modules[projection].iter().map(|module| module.outputs).sum()
    }
}
