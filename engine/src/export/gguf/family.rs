//! An architecture in llama.cpp's terms: its settings, and its names for the tensors.

use luthier_kernels::Nonlinearity;
use luthier_spec::Finding;

use super::file::{Metadata, Value};
use super::unsupported;
use crate::model::{Architecture, Projection, Rotary, Scaling};

const MODULES: [(&str, &str); 7] = [
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("o_proj", "attn_output"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
];

pub enum Origin {
    /// By its name in transformers.
    Stored(String),
    /// The same, of queries or keys whose features must be put in llama.cpp's order.
    Rotated(String),
    Computed(Vec<f32>),
}

pub struct Family<'a> {
    model: &'a Architecture,
    /// Mistral is a Llama to llama.cpp.
    name: &'static str,
}

impl<'a> Family<'a> {
    pub fn new(model: &'a Architecture) -> Result<Self, Finding> {
        let name = match &*model.kind {
            "llama" | "mistral" => "llama",
            "qwen2" => "qwen2",
            "qwen3" => "qwen3",
            other => {
                return Err(unsupported(format!(
                    "the architecture `{other}`, only for llama, mistral, qwen2 and qwen3"
                )));
            }
        };
        if model.activation != Nonlinearity::Silu {
            return Err(unsupported("an activation other than silu"));
        }
        if name == "qwen2" && model.query_width() != model.width {
            return Err(unsupported("a Qwen2 with a head_dim of its own"));
        }
        let scaling = match &model.rotary.scaling {
            Scaling::Llama3 if name != "llama" => "llama3",
            Scaling::Other(kind) => kind,
            _ => return Ok(Self { model, name }),
        };
        Err(unsupported(format!("this model's RoPE scaling, `{scaling}`")))
    }

    pub fn metadata(&self) -> Metadata {
        let model = self.model;
        // llama.cpp gives these families no window, so they are right only within it.
        let context =
            model.windows.iter().flatten().fold(model.context, |context, &window| context.min(window as usize));
        let mut settings = vec![
            ("vocab_size", Value::Count(model.vocabulary)),
            ("context_length", Value::Count(context)),
            ("block_count", Value::Count(model.layers())),
            ("embedding_length", Value::Count(model.width)),
            ("feed_forward_length", Value::Count(model.mlp_width)),
            ("attention.head_count", Value::Count(model.query_heads)),
            ("attention.head_count_kv", Value::Count(model.kv_heads)),
            ("attention.key_length", Value::Count(model.head_size)),
            ("attention.value_length", Value::Count(model.head_size)),
            ("attention.layer_norm_rms_epsilon", Value::Float(model.norm_epsilon)),
            ("rope.dimension_count", Value::Count(model.head_size)),
            ("rope.freq_base", Value::Float(model.rotary.theta)),
        ];
        let scaled = |kind: &str, factor| {
            [("rope.scaling.type", Value::Text(kind.into())), ("rope.scaling.factor", Value::Float(factor))]
        };
        match model.rotary.scaling {
            Scaling::None | Scaling::Llama3 | Scaling::Other(_) => {}
            Scaling::Linear(factor) => settings.extend(scaled("linear", factor)),
            Scaling::PlainYarn { factor, trained } => {
                settings.extend(scaled("yarn", factor));
                settings.push(("rope.scaling.original_context_length", Value::Count(trained)));
            }
        }
        let own = settings.into_iter().map(|(key, value)| (format!("{}.{key}", self.name), value));
        std::iter::once(("general.architecture".into(), Value::Text(self.name.into()))).chain(own).collect()
    }

    /// Each tensor's name, shape and origin.
    pub fn tensors(&self, is_stored: impl Fn(&str) -> bool) -> Vec<(String, Vec<usize>, Origin)> {
        let (model, names) = (self.model, self.model.names);
        let weight = |name: &str, shape: &[usize], path: &str| {
            (format!("{name}.weight"), shape.to_vec(), Origin::Stored(format!("{path}.weight")))
        };
        // A tied model's files may hold either table, or both. Without an output, llama.cpp uses the embedding.
        let (table, embedding, head) = ([model.vocabulary, model.width], model.embedding_name(), model.head_name());
        let lacks = |path: &str| model.tied_head && !is_stored(&format!("{path}.weight"));
        let mut tensors = vec![weight("token_embd", &table, if lacks(&embedding) { &head } else { &embedding })];
        if !lacks(&embedding) && !lacks(&head) {
            tensors.push(weight("output", &table, &head));
        }
        tensors.push(weight("output_norm", &[model.width], &model.final_norm_name()));
        if let Rotary { scaling: Scaling::Llama3, theta, frequencies, .. } = &model.rotary {
            let plain = |pair: usize| theta.powf(pair as f32 / frequencies.len() as f32).recip();
            let divisors = frequencies.iter().enumerate().map(|(pair, scaled)| plain(pair) / scaled).collect();
            tensors.push(("rope_freqs.weight".into(), vec![frequencies.len()], Origin::Computed(divisors)));
        }
        let [query_norm, key_norm] = names.head_norms.map_or([None; 2], |norms| norms.map(Some));
        let norms = [
            ("attn_norm", model.width, Some(names.attention_norm)),
            ("ffn_norm", model.width, names.mlp_norm),
            ("attn_q_norm", model.head_size, query_norm),
            ("attn_k_norm", model.head_size, key_norm),
        ];
        for layer in 0..model.layers() {
            tensors.extend(norms.into_iter().filter_map(|(name, length, path)| {
                Some(weight(&format!("blk.{layer}.{name}"), &[length], &model.layer_path(layer, path?)))
            }));
            for projection in Projection::ALL {
                for module in &model.modules[projection] {
                    let (_, name) =
                        MODULES.into_iter().find(|&(own, _)| own == module.name()).expect("Llama's modules");
                    let is_rotated = self.name == "llama" && ["attn_q", "attn_k"].contains(&name);
                    let origin = if is_rotated { Origin::Rotated } else { Origin::Stored };
                    let path = model.layer_path(layer, module.path);
                    let part =
                        |part, shape| (format!("blk.{layer}.{name}.{part}"), shape, origin(format!("{path}.{part}")));
                    tensors.push(part("weight", vec![module.outputs, model.inputs(projection)]));
                    tensors.extend(module.bias.then(|| part("bias", vec![module.outputs])));
                }
            }
        }
        tensors
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_scaling_is_the_one_that_was_trained_however_the_config_spells_it() {
        let (old, plain) = (json!({"type": "yarn", "factor": 4.0}), json!({"rope_type": "default"}));
        for spelling in [
            json!({"rope_scaling": old}),
            json!({"rope_scaling": old, "rope_parameters": plain}),
            json!({"rope_parameters": {"full_attention": old}}),
        ] {
            let mut config = json!({
                "model_type": "qwen2", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
                "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 16, "max_position_embeddings": 128,
            });
            config.as_object_mut().unwrap().extend(spelling.as_object().unwrap().clone());
            let model = Architecture::from_json(config).unwrap();
            let metadata = Family::new(&model).unwrap().metadata();
            let factor = metadata.iter().find(|(key, _)| key == "qwen2.rope.scaling.factor");
            assert!(matches!(factor, Some((_, Value::Float(4.0)))), "{spelling}");
        }
    }
}
