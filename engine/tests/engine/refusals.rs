//! Models and adapters that cannot be trained are refused with their cause; other spellings of good ones are not.

use std::path::Path;

use luthier_engine::{Error, Job, TrainOptions, preflight};
use luthier_kernels::Precision;
use luthier_spec::{Quantization, TargetModules};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::support::{Recording, copy_of, cpu, edit_json, job, job_in};

fn assert_refused(job: &Job, cause: &str) {
    let error = Recording::default().run(job, cpu(Precision::F32), &TrainOptions::default()).unwrap_err();
    assert!(matches!(error, Error::Refused(_)) && error.to_string().contains(cause), "{cause}: {error}");
}

fn assert_refused_with(model: &str, file: &str, field: &str, value: Value, cause: &str) {
    let copy = copy_of(model);
    edit_json(&copy.path().join(file), |fields| fields[field] = value);
    assert_refused(&job_in(copy.path()), cause);
}

fn adapter(job: &Job) -> Vec<u8> {
    Recording::of(job, cpu(Precision::F32), &TrainOptions::default()).adapter()
}

#[test]
fn settings_of_a_model_are_never_ignored() {
    for (model, field, value, cause) in [
        ("llama", "model_type", json!("mamba"), "the architecture `mamba`"),
        ("llama", "hidden_act", json!("relu2"), "the activation `relu2`"),
        ("llama", "rope_scaling", json!({"type": "dynamic", "factor": 2}), "the RoPE scaling `dynamic`"),
        ("llama", "rope_scaling", json!({"type": "linear", "factor": 0}), "must be positive"),
        ("llama", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("llama", "quantization_config", json!({"quant_method": "gptq"}), "quantized weights (gptq)"),
        ("llama", "quantization_config", json!({"load_in_4bit": true}), "quantized weights (fp4)"),
        ("llama", "quantization_config", json!({"load_in_8bit": true}), "bitsandbytes' 8 bits"),
        ("llama", "hidden_size", json!(60), "hidden_size of 60"),
        ("llama", "num_attention_heads", json!(0), "num_attention_heads"),
        ("llama", "num_key_value_heads", json!(3), "not a multiple of num_key_value_heads"),
        ("qwen2", "layer_types", json!(["linear_attention", "full_attention"]), "linear_attention"),
        ("qwen3", "is_causal", json!(false), "`is_causal: false`"),
        ("phi", "qk_layernorm", json!(true), "`qk_layernorm: true`"),
        ("mpt", "attn_config", json!({"clip_qkv": 6}), "`clip_qkv: 6`"),
        ("mpt", "attn_config", json!({"alibi": false}), "`alibi: false`"),
        ("mpt", "no_bias", json!(false), "`no_bias: false`"),
        ("gpt_bigcode", "multi_query", json!(false), "`multi_query: false`"),
        ("gpt2", "add_cross_attention", json!(true), "`add_cross_attention: true`"),
        ("gpt2", "n_embd", json!(null), "n_embd is missing"),
        ("gemma3", "final_logit_softcapping", json!(30.0), "`final_logit_softcapping: 30.0`"),
        ("gemma3", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gpt2-4bit", "quantization_config", nf4(true), "not quantized as quantization_config says"),
        ("gpt2", "quantization_config", nf4(false), "not quantized as quantization_config says"),
    ] {
        assert_refused_with(model, "config.json", field, value, cause);
    }
}

fn nf4(double: bool) -> Value {
    json!({"load_in_4bit": true, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": double})
}

#[test]
fn a_4_bit_checkpoint_decides_the_quantization() {
    let mut job = job("mistral-4bit");
    assert_eq!(preflight(job.clone()).unwrap().job.spec.quantization, Quantization::Nf4);
    job.spec.quantization = Quantization::Int8;
    assert_refused(&job, "already in 4 bits");
}

#[test]
fn gemma_3_never_trains_in_f16() {
    let mut job = job("gemma3");
    let card = luthier_emulator::backend(75, Precision::F16);
    let error = Recording::default().run(&job, card, &TrainOptions::default()).unwrap_err();
    assert!(error.to_string().contains("too large for f16"), "{error}");
    job.spec.precision = luthier_spec::Precision::F16;
    assert_refused(&job, "too large for f16");
}

#[test]
fn learned_positions_end_at_the_context() {
    let mut job = job("gpt2");
    job.spec.hyperparameters.max_seq_len = Some(257);
    assert_refused(&job, "256");
}

#[test]
fn settings_of_an_adapter_are_never_ignored() {
    for (field, value, cause) in [
        ("use_dora", json!(true), "use_dora"),
        ("alpha_pattern", json!({"q_proj": 8}), "alpha_pattern"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("r", json!(4), "has the shape [5, 56], not [4, 56]"),
    ] {
        assert_refused_with("llama", "start/adapter_config.json", field, value, cause);
    }
}

#[test]
fn an_adapter_with_renamed_or_missing_tensors_is_refused() {
    let copy = copy_of("llama");
    let path = copy.path().join("start/adapter_model.safetensors");
    let bytes = std::fs::read(&path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();

    let renamed = file.iter().map(|(name, view)| (name.replace("base_model.", ""), view));
    safetensors::serialize_to_file(renamed, None, &path).unwrap();
    assert_refused(&job_in(copy.path()), "has no place in this model");

    let partial = file.iter().filter(|(name, _)| !name.contains("layers.2.mlp.up_proj.lora_B"));
    safetensors::serialize_to_file(partial, None, &path).unwrap();
    assert_refused(&job_in(copy.path()), "layers.2.mlp.up_proj.lora_B.weight is missing");
}

#[test]
fn an_unknown_target_module_lists_the_known_ones() {
    let mut job = Job { init_adapter: None, ..job("phi3") };
    job.spec.lora.target_modules = TargetModules::Named(vec!["query".into()]);
    assert_refused(&job, "qkv_proj, o_proj, gate_up_proj, down_proj");
}

#[test]
fn weights_cut_short_are_refused_but_preflight_needs_none() {
    let copy = copy_of("llama");
    let path = copy.path().join("model.safetensors");
    std::fs::write(&path, &std::fs::read(&path).unwrap()[..50_000]).unwrap();
    assert_refused(&job_in(copy.path()), "model.safetensors: the model's weights cannot be read: it is cut short");
    std::fs::remove_file(path).unwrap();
    assert_eq!(preflight(job_in(copy.path())).unwrap().job.spec.lora.r, 5);
}

#[test]
fn shards_and_an_old_config_give_the_same_adapter() {
    let copy = copy_of("llama");
    edit_json(&copy.path().join("config.json"), |config| {
        let mut rope = config["rope_parameters"].take();
        config["rope_theta"] = rope["rope_theta"].take();
        config["rope_scaling"] = rope;
    });
    let bytes = std::fs::read(copy.path().join("model.safetensors")).unwrap();
    std::fs::remove_file(copy.path().join("model.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let shard = |name: &str| if name.contains("k_proj") { "a.safetensors" } else { "b.safetensors" };
    for part in ["a.safetensors", "b.safetensors"] {
        let tensors = file.iter().filter(|(name, _)| shard(name) == part);
        safetensors::serialize_to_file(tensors, None, &copy.path().join(part)).unwrap();
    }
    let map: Value = file.names().into_iter().map(|name| (name, shard(name))).collect();
    std::fs::write(copy.path().join("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
    assert!(adapter(&job_in(copy.path())) == adapter(&job("llama")));
}

fn rename_tensors(path: &Path, rename: impl Fn(&str) -> String) {
    let bytes = std::fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    safetensors::serialize_to_file(file.iter().map(|(name, view)| (rename(name), view)), None, path).unwrap();
}

#[test]
fn gpt_2_saved_without_its_head_gives_the_same_adapter() {
    let copy = copy_of("gpt2");
    rename_tensors(&copy.path().join("model.safetensors"), |name| name.replace("transformer.", ""));
    assert!(adapter(&job_in(copy.path())) == adapter(&job("gpt2")));
}

#[test]
fn a_multimodal_gemma_3_with_an_old_config_trains_as_its_text_model() {
    let copy = copy_of("gemma3");
    edit_json(&copy.path().join("config.json"), |config| {
        let mut text = config.take();
        for new in ["rope_parameters", "layer_types", "_sliding_window_pattern"] {
            text.as_object_mut().unwrap().remove(new);
        }
        text["rope_scaling"] = json!({"rope_type": "linear", "factor": 8.0});
        text["sliding_window_pattern"] = json!(2);
        *config = json!({"model_type": "gemma3", "text_config": text});
    });
    rename_tensors(&copy.path().join("model.safetensors"), |name| format!("language_model.{name}"));
    let start = copy.path().join("start/adapter_model.safetensors");
    rename_tensors(&start, |name| name.replace(".layers.", ".language_model.layers."));
    let losses = |job: Job| {
        let run = Recording::of(&job, cpu(Precision::F32), &TrainOptions::default());
        Vec::from_iter(run.metrics.iter().map(|metrics| metrics.train_loss))
    };
    assert_eq!(losses(job_in(copy.path())), losses(job("gemma3")));
}

#[test]
fn the_usual_names_mean_the_modules_of_any_architecture() {
    for (model, names, saved) in [
        ("phi3", json!(["q_proj", "v_proj", "up_proj"]), json!(["qkv_proj", "gate_up_proj"])),
        ("mistral", json!(["qkv_proj"]), json!(["q_proj", "k_proj", "v_proj"])),
        ("phi", json!(["k_proj", "o_proj", "down_proj"]), json!(["k_proj", "dense", "fc2"])),
        ("mpt", json!(["v_proj", "o_proj"]), json!(["Wqkv", "out_proj"])),
        ("gpt2", json!(["q_proj", "o_proj"]), json!(["c_attn", "attn.c_proj"])),
        ("gpt_bigcode", json!(["c_proj"]), json!(["c_proj"])),
    ] {
        let adapt = |names: Value| {
            let mut job = Job { init_adapter: None, ..job(model) };
            job.spec.lora.target_modules = names.try_into().unwrap();
            Recording::of(&job, cpu(Precision::F32), &TrainOptions::default())
        };
        let run = adapt(names);
        let config = std::fs::read(run.checkpoint(3).join("adapter_config.json")).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&config).unwrap()["target_modules"], saved);
        assert!(run.adapter() == adapt(saved).adapter());
    }
}

#[test]
fn any_one_target_gets_the_gradient_that_it_gets_among_all() {
    // While B is zero, the model is the base whatever is adapted, and B's gradient depends on its own A alone.
    for model in ["llama", "phi"] {
        assert_each_target_gets_its_gradient(Job { init_adapter: None, ..job(model) });
    }
}

fn assert_each_target_gets_its_gradient(mut job: Job) {
    job.spec.hyperparameters.max_steps = Some(1);
    job.spec.hyperparameters.max_grad_norm = 0.0;
    let moments = |job: &Job| {
        let run = Recording::of(job, cpu(Precision::F32), &TrainOptions::default());
        crate::support::tensors(&run.checkpoint(1).join("optimizer.safetensors"), "exp_avg.")
    };
    let all = moments(&job);
    for target in ["k_proj", "o_proj", "gate_proj", "down_proj"] {
        job.spec.lora.target_modules = TargetModules::Named(vec![target.into()]);
        for (name, values) in moments(&job) {
            assert_eq!(name.contains("lora_B"), values.iter().any(|&value| value != 0.0), "{name}");
            assert!(values.iter().zip(&all[&name]).all(|(a, b)| (a - b).abs() < 1e-7), "{name}");
        }
    }
}
