//! The output head, which is also the embedding.

use luthier_kernels::{DType, Embed, Linear, LinearBackward, LinearShape, Storage};
use rand::RngExt;

use super::linear::load;
use crate::estimate::{Format, sum};
use crate::rig::{Layout, Rig};
use crate::table::Table;
use crate::{Check, Outcome, trees};

/// What some models add to a plain head and embedding.
#[derive(Clone, Copy)]
struct Extras {
    bias: bool,
    scale: f32,
    learned_positions: bool,
}

const NONE: Extras = Extras { bias: false, scale: 1.0, learned_positions: false };

fn check(name: &str, tokens: usize, inputs: usize, vocabulary: usize, stored: DType) -> Check {
    check_with(name, [tokens, inputs, vocabulary], stored, NONE)
}

fn check_with(name: &str, [tokens, inputs, vocabulary]: [usize; 3], stored: DType, extras: Extras) -> Check {
    let shape = LinearShape { inputs, outputs: vocabulary, storage: Storage::Dense(stored), lora: None, is_head: true };
    Check::new(format!("head/{name}"), move |rig| run(rig, tokens, &shape, stored, extras))
}

pub fn checks() -> Vec<Check> {
    vec![
        check("odd vocabulary", 23, 72, 1003, DType::Bf16),
        check("one token", 1, 40, 131, DType::F32),
        check("tiny vocabulary", 70, 8, 3, DType::F16),
        check("wide", 5, 16, 2051, DType::Bf16),
        check("whole tiles", 32, 128, 256, DType::Bf16),
        check_with("bias, scale", [7, 40, 131], DType::Bf16, Extras { bias: true, scale: 6.3, ..NONE }),
        check_with("learned positions", [9, 72, 24], DType::Bf16, Extras { learned_positions: true, ..NONE }),
    ]
}

pub fn large() -> Vec<Check> {
    vec![check("large", 130, 256, 151_936, DType::Bf16), check("large and odd", 301, 1024, 32_003, DType::Bf16)]
}

fn run(rig: &mut Rig, tokens: usize, shape: &LinearShape, stored: DType, extras: Extras) -> Outcome {
    let (inputs, vocabulary, act) = (shape.inputs, shape.outputs, Format::of(rig.act));
    let bias = extras.bias.then(|| rig.noise(1, vocabulary, 1.0).values);
    let (layer, weights) = load(rig, shape, stored, bias.as_deref())?;
    let weight = |word: usize, k: usize| weights.at(word, k).rounded(act);
    rig.reserve(tokens)?;

    let mut words: Vec<u32> = (0..tokens).map(|_| rig.random.random_range(0..vocabulary as u32)).collect();
    words[0] = 0;
    words[tokens - 1] = vocabulary as u32 - 1;
    let indices = rig.indices("tokens", &words)?;
    let embedded = rig.output("the embedding", Layout::strided(DType::F32, tokens, inputs))?;
    let tree = trees::segments([(0, tokens as u32 - tokens as u32 / 2), (1, tokens as u32 / 2)]);
    rig.backend.set_tree(&tree)?;
    let learned =
        extras.learned_positions.then(|| rig.noisy("positions", Layout::strided(DType::F32, tokens, inputs), 0.1));
    let (positions, learned) = learned.transpose()?.unzip();
    let op = Embed { table: layer, tokens: indices, scale: extras.scale, positions, to: embedded };
    rig.run(&[embedded], |backend| backend.embed(op))?;
    rig.expect(embedded, |t, k| {
        // Each operation widens an estimate, so only those that the case has are applied.
        let row = weight(words[t] as usize, k);
        let scaled = if extras.scale == 1.0 { row } else { row * extras.scale };
        learned.as_ref().map_or(scaled, |learned| scaled + learned[tree.positions[t] as usize][k])
    })?;

    let (x, x_values) = rig.noisy("x", Layout::strided(rig.act, tokens, inputs), 1.0)?;
    let y = rig.output("logits", Layout::strided(DType::F32, tokens, vocabulary))?;
    rig.run(&[y.padded()], |backend| backend.linear(Linear { layer, x, y, dropout_keys: None }))?;
    rig.expect_sample(y, |t, word| {
        let product = sum(inputs, |k| weight(word, k) * x_values[t][k]);
        bias.as_ref().map_or(product, |bias| product + bias[word])
    })?;

    let (dy, dy_values) = rig.noisy("d_logits", Layout::strided(rig.act, tokens, vocabulary), 1.0)?;
    let zero_padded =
        Table::from_fn(tokens, dy.padded().cols, |t, word| dy_values[t].get(word).copied().unwrap_or(0.0));
    rig.write(dy.padded(), &zero_padded.encode(rig.act))?;
    let dx = rig.output("dx", Layout::strided(rig.act, tokens, inputs))?;
    let gradients = rig.output("gradients", Layout::dense(DType::F32, 1, 8))?;
    let op = LinearBackward { layer, x, dy, dx: Some(dx), gradients, dropout_keys: None };
    rig.run(&[dx], |backend| backend.linear_backward(op))?;
    let transposed = weights.transposed();
    rig.expect_sample(dx, |t, k| sum(vocabulary, |word| transposed.at(k, word).rounded(act) * dy_values[t][word]))
}
