//! Three steps against transformers and PEFT. `bench/reference.py` makes the expected values.

use luthier_emulator::backend as emulated;
use luthier_engine::{Job, Plan, TrainOptions};
use luthier_kernels::{Backend, Precision};
use luthier_spec::Quantization;
use serde_json::json;

use crate::support::{Recording, Tensors, copy_of, cpu, edit_json, fixture, job, job_in, tensors};

const MODELS: [&str; 10] =
    ["llama", "mistral", "phi3", "phi", "mpt", "gpt_bigcode", "gpt2", "qwen2", "qwen3", "gemma3"];
/// The longest of the rows, which no pass can split.
const LONGEST_ROW: usize = 139;

pub fn difference(from: &Tensors, less: &Tensors, weight: f32) -> Tensors {
    let subtract = |name, values: &[f32]| values.iter().zip(&less[name]).map(|(a, b)| a - weight * b).collect();
    from.iter().map(|(name, values)| (name.clone(), subtract(name, values))).collect()
}

/// Each tensor by relative L2, after multiplying `found` by `scale`.
pub fn assert_close(what: &str, found: &Tensors, scale: f64, expected: &Tensors, limit: f64) {
    assert!(found.keys().eq(expected.keys()), "{what}: other tensors");
    for (name, expected) in expected {
        assert_eq!(found[name].len(), expected.len());
        let pairs = found[name].iter().zip(expected).map(|(&a, &b)| (f64::from(a) * scale, f64::from(b)));
        let (error, size) = pairs.fold((0.0, 0.0), |(error, size), (a, b)| (error + (a - b).powi(2), size + b * b));
        let distance = (error / size).sqrt();
        assert!(distance <= limit, "{what}: {name} is {distance:.2e} away");
    }
}

fn assert_matches_peft(model: &str, backend: impl Backend + 'static) {
    assert_matches(model, "none", &job(model), backend, &TrainOptions::default());
}

/// `variant` names the file of expected values.
fn assert_matches(
    model: &str,
    variant: &str,
    job: &Job,
    backend: impl Backend + 'static,
    options: &TrainOptions,
) -> Recording {
    let exact = backend.precision() == Precision::F32;
    let (loss_limit, gradient_limit) = if exact { (1e-4, 1e-4) } else { (5e-3, 5e-2) };
    let run = Recording::of(job, backend, options);
    let expected = |prefix: &str| tensors(&fixture(model).join(format!("expected/{variant}.safetensors")), prefix);
    let (losses, norms) = (&expected("losses")[""], &expected("grad_norms")[""]);
    assert_eq!(run.metrics.len(), losses.len());

    let moment = |step| tensors(&run.checkpoint(step).join("optimizer.safetensors"), "exp_avg.");
    for (metrics, (&loss, &norm)) in run.metrics.iter().zip(losses.iter().zip(norms)) {
        let (step, what) = (metrics.step, format!("{model}, step {}", metrics.step));
        assert!((metrics.train_loss - f64::from(loss)).abs() <= loss_limit, "{what}: {metrics:?} against {loss}");
        assert!((metrics.grad_norm / f64::from(norm) - 1.0).abs() <= gradient_limit, "{what}: {metrics:?}");
        // AdamW's first moment gains a tenth of the clipped gradient.
        let clip = job.spec.hyperparameters.max_grad_norm / (metrics.grad_norm + 1e-6);
        assert!(clip < 1.0);
        let gained = if step == 1 { moment(1) } else { difference(&moment(step), &moment(step - 1), 0.9) };
        assert_close(&what, &gained, 10.0 / clip, &expected(&format!("gradient.{step}.")), gradient_limit);
    }
    if exact {
        let start = tensors(&fixture(model).join("start/adapter_model.safetensors"), "");
        let end = tensors(&run.checkpoint(3).join("adapter_model.safetensors"), "");
        let expected = difference(&expected("adapter."), &start, 1.0);
        // Leaving out the weight decay alone would move an update by over 1e-2.
        assert_close(&format!("{model}, update"), &difference(&end, &start, 1.0), 1.0, &expected, 1e-3);
    }
    run
}

/// Under every plan for the CPU, down to the smallest, which has the MLP in chunks.
fn assert_matches_under_every_plan(model: &str, variant: &str, job: &Job) {
    let mut options = TrainOptions::default();
    loop {
        let run = assert_matches(model, variant, job, cpu(Precision::F32), &options);
        let plan: Plan = serde_json::from_value(run.state()["progress"]["plan"].clone()).unwrap();
        if plan.mlp_rows.is_some() {
            assert!(plan.tokens_per_pass == LONGEST_ROW && plan.recomputed_layers > 0, "{plan:?}");
            break;
        }
        options.memory_limit = Some(run.start.unwrap().planned_bytes as usize - 1);
    }
}

#[test]
fn cpu_f32() {
    for model in MODELS {
        assert_matches_peft(model, cpu(Precision::F32));
    }
}

#[test]
fn cpu_bf16() {
    for model in MODELS {
        assert_matches_peft(model, cpu(Precision::Bf16));
    }
}

#[test]
fn emulated_sm_80_bf16() {
    for model in MODELS {
        assert_matches_peft(model, emulated(80, Precision::Bf16));
    }
}

#[test]
fn emulated_sm_75_f16() {
    assert_matches_peft("phi3", emulated(75, Precision::F16));
}

#[test]
fn emulated_sm_75_f32() {
    assert_matches_peft("gemma3", emulated(75, Precision::F32));
}

#[test]
fn smaller_passes_recomputation_and_chunks_give_the_same_gradient() {
    // The three kinds of block: plain, parallel, and with norms of its outputs.
    for model in ["llama", "phi", "gemma3"] {
        assert_matches_under_every_plan(model, "none", &job(model));
    }
}

#[test]
fn quantized_weights_have_the_values_of_bitsandbytes() {
    use Quantization::{Int8, Nf4};
    // The last two were saved by bitsandbytes: with quantized scales and some modules skipped, and with plain scales.
    let unasked = Quantization::None;
    let cases =
        [("phi3", Nf4), ("gpt2", Nf4), ("gpt_bigcode", Int8), ("mistral-4bit", unasked), ("gpt2-4bit", unasked)];
    for (model, quantization) in cases {
        let (mut job, variant) = (job(model), quantization.to_string());
        job.spec.quantization = quantization;
        assert_matches(model, &variant, &job, cpu(Precision::F32), &TrainOptions::default());
        assert_matches(model, &variant, &job, emulated(80, Precision::Bf16), &TrainOptions::default());
    }
}

#[test]
fn dropout_gives_what_peft_gives_with_the_same_masks() {
    let copy = copy_of("phi");
    edit_json(&copy.path().join("start/adapter_config.json"), |config| config["lora_dropout"] = json!(0.25));
    let job = job_in(copy.path());
    assert_matches_under_every_plan("phi", "dropout", &job);
    assert_matches("phi", "dropout", &job, emulated(80, Precision::Bf16), &TrainOptions::default());
}
