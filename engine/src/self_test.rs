//! A tiny training step that a device must get right before it is given a job.

use luthier_cpu::CpuBackend;
use luthier_data::Sequence;
use luthier_kernels::{Backend, Precision};
use luthier_spec::{Finding, Hyperparameters, LoraSpec, Optimizer};
use serde_json::json;

use crate::adapter::AdapterLayout;
use crate::decoder::Halt;
use crate::model::{Architecture, TensorSource};
use crate::optimizer::{Learned, state_bytes};
use crate::pass::{self, Packing};
use crate::plan::{Demand, Plan};
use crate::random::Random;
use crate::tensors::Tensor;
use crate::trainer::{Backward, Trainer, Update};
use crate::{Error, Result};

/// The limits of the parity tests at 16 bits.
const LOSS_LIMIT: f64 = 5e-3;
const GRADIENT_LIMIT: f64 = 5e-2;
const LOSS_SCALE: f32 = 1024.0;

/// Attention is compiled apart for each, and these are the ones that most models have.
pub const HEAD_SIZES: [usize; 3] = [64, 96, 128];

pub fn tiny_model(head_size: usize) -> Architecture {
    let config = json!({
        "model_type": "qwen3",
        "head_dim": head_size,
        "vocab_size": 203,
        "hidden_size": 128,
        "intermediate_size": 168,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    });
    Architecture::from_json(config).expect("the config is valid")
}

fn noise(name: &str, count: usize, centre: f32, spread: f32) -> Vec<f32> {
    let random = Random::new(0, name);
    (0..count as u64).map(|index| centre + spread * random.symmetric(index)).collect()
}

struct RandomWeights;

impl TensorSource for RandomWeights {
    fn contains(&self, _: &str) -> bool {
        true
    }

    fn read(&self, name: &str, shape: &[usize]) -> std::result::Result<Tensor, Finding> {
        let (rows, cols, centre) = if let &[rows, cols] = shape { (rows, cols, 0.0) } else { (1, shape[0], 1.0) };
        Ok(Tensor::from_f32(rows, cols, &noise(name, rows * cols, centre, 0.1)))
    }
}

/// The step's loss, and its first moment, which is a multiple of its gradient.
fn step(backend: Box<dyn Backend>, head_size: usize) -> Result<(f64, Vec<f32>)> {
    let model = tiny_model(head_size);
    let adapter = AdapterLayout::new(&model, &LoraSpec::default())?;
    // Rows with a common prefix of 20 tokens.
    let token = |row: u32, at: u32| (at * at + at.saturating_sub(19) * row) % model.vocabulary as u32;
    let rows =
        [(1, 90), (2, 37), (3, 55)].map(|(row, length)| (0..length).map(|at| token(row, at)).collect::<Vec<_>>());
    let trained: Vec<bool> = (0..90).map(|at| at >= 12).collect();
    let sequences = rows.iter().map(|tokens| Sequence { row: 0, tokens, trained: &trained[..tokens.len()] });
    let state_bytes = state_bytes(Optimizer::Adamw, adapter.parameters());
    let demand = Demand { longest_row: 90, least_pass: 90, step_tokens: 182, state_bytes, cache_tokens: 0 };
    let packing = Packing { rotary: &model.rotary, limit: demand.step_tokens, share: true, together: 1 };
    let passes = pass::pack(&Vec::from_iter(sequences), packing);

    let learned = Learned::start(noise("adapter", adapter.parameters(), 0.0, 0.05), Optimizer::Adamw);
    let mut trainer = Trainer::load(backend, &model, &adapter, &RandomWeights, demand, false, learned)?;
    trainer.set_plan(Plan {
        tokens_per_pass: demand.step_tokens,
        logit_rows: 64,
        mlp_rows: None,
        host_embedding: false,
        recomputed_layers: 1,
        offload: false,
        kept_inputs: 0,
    })?;
    let backward = Backward { loss_scale: LOSS_SCALE, dropout: None };
    if let Err(Halt::Failed(error)) = trainer.run(&passes, Some(backward), &mut || false) {
        return Err(error.into());
    }
    let settings = &Hyperparameters { max_grad_norm: 0.0, ..Hyperparameters::default() };
    trainer.update(Update { settings, step: 1, learning_rate: settings.learning_rate, loss_scale: LOSS_SCALE })?;
    let score = trainer.scores(&passes)?.total();
    let [first_moment, _] = trainer.learned()?.moments.to_f32();
    Ok((score.loss / score.targets as f64, first_moment))
}

pub fn compare_with_cpu(backend: Box<dyn Backend>, head_size: usize) -> Result<()> {
    let (loss, gradient) = step(backend, head_size)?;
    let (expected_loss, expected) = step(Box::new(CpuBackend::new(Precision::F32)?), head_size)?;
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let distance = norm(&mut gradient.iter().zip(&expected).map(|(a, b)| a - b)) / norm(&mut expected.iter().copied());
    if (loss - expected_loss).abs() <= LOSS_LIMIT && distance <= GRADIENT_LIMIT {
        return Ok(());
    }
    Err(Error::Device(format!(
        "a training step gave a loss of {loss:.4} where the CPU gives {expected_loss:.4}, and gradients {:.1}% apart",
        100.0 * distance
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_a_sound_device_and_fails_a_coarse_one() {
        compare_with_cpu(Box::new(luthier_emulator::backend(80, Precision::Bf16)), 64).unwrap();
        let error = compare_with_cpu(Box::new(luthier_emulator::backend(89, Precision::Fp8)), 64).unwrap_err();
        assert!(error.to_string().contains("where the CPU gives"), "{error}");
    }
}
