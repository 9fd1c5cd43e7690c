//! What a model's files, PEFT and users call its parts.

use super::{Architecture, Module, Projection};

const HEAD: &str = "lm_head";

/// Modules that are not linear. Those that are absent are not part of the architecture.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Names {
    /// Holds all but the head.
    pub root: &'static str,
    pub embedding: &'static str,
    /// Learned positions, which are added to the embedding.
    pub positions: Option<&'static str>,
    pub layers: &'static str,
    pub final_norm: &'static str,
    pub attention_norm: &'static str,
    /// Without one the block is parallel: the MLP reads what attention reads.
    pub mlp_norm: Option<&'static str>,
    /// Of each head of the queries, and of the keys.
    pub head_norms: Option<[&'static str; 2]>,
    /// Of attention's output and the MLP's, before they join the residual stream.
    pub output_norms: Option<[&'static str; 2]>,
}

impl Names {
    pub(super) const HEAD_NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];
    pub(super) const LLAMA: Self = Self {
        root: "model",
        embedding: "embed_tokens",
        positions: None,
        layers: "layers",
        final_norm: "norm",
        attention_norm: "input_layernorm",
        mlp_norm: Some("post_attention_layernorm"),
        head_norms: None,
        output_norms: None,
    };
}

impl Projection {
    /// The usual name of the whole, and of each part.
    fn usual_names(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Qkv => ("qkv_proj", &["q_proj", "k_proj", "v_proj"]),
            Self::Out => ("o_proj", &[]),
            Self::GateUp => ("gate_up_proj", &["gate_proj", "up_proj"]),
            Self::Down => ("down_proj", &[]),
        }
    }
}

impl Architecture {
    /// The whole path of a module directly under the root.
    pub fn path(&self, name: &str) -> String {
        format!("{}.{name}", self.names.root)
    }

    /// The whole path of a module within a layer, as PEFT has it.
    pub fn layer_path(&self, layer: usize, path: &str) -> String {
        self.path(&format!("{}.{layer}.{path}", self.names.layers))
    }

    pub fn embedding_name(&self) -> String {
        self.path(self.names.embedding)
    }

    pub fn final_norm_name(&self) -> String {
        self.path(self.names.final_norm)
    }

    pub fn head_name(&self) -> String {
        HEAD.into()
    }

    /// A tensor's name in files that hold `name` under another: those saved without the head lack the root, and a
    /// multimodal model's nest the other way round.
    pub fn stored_name(&self, name: &str, is_stored: impl Fn(&str) -> bool) -> String {
        let others = match name.strip_prefix(&self.path("")) {
            Some(rest) => vec![rest.into(), format!("language_model.model.{rest}")],
            None => vec![format!("language_model.{name}")],
        };
        std::iter::once(name.to_string()).chain(others).find(|name| is_stored(name)).unwrap_or_else(|| name.into())
    }

    /// The modules that an entry of `target_modules` means. The name of a part means all of a fused module.
    pub fn modules_named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Module> {
        Projection::ALL.into_iter().flat_map(move |projection| {
            let (modules, (whole, parts)) = (&self.modules[projection], projection.usual_names());
            let means_all = name == whole || (modules.len() == 1 && parts.contains(&name));
            modules.iter().filter(move |module| means_all || module.path == name || module.name() == name)
        })
    }

    /// The `target_modules` that mean these modules and no others, to PEFT as to us.
    pub fn target_names(&self, is_target: impl Fn(&Module) -> bool) -> Vec<&'static str> {
        let all = || self.modules.0.iter().flatten();
        let mut names = Vec::new();
        for module in all().filter(|module| is_target(module)) {
            let is_clear = all().filter(|other| other.name() == module.name()).all(&is_target);
            let name = if is_clear { module.name() } else { module.path };
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }
}
