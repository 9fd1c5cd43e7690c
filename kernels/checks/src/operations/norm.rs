//! The residual update with its norm, and the norm of a block's output.

use luthier_kernels::{DType, Norm, NormBackward, NormKind, OutputNorm};

use crate::estimate::{Estimate, Format, sum};
use crate::rig::{Layout, Rig};
use crate::table::Table;
use crate::{Check, Outcome};

const EPSILON: f32 = 1e-5;

#[derive(Clone, Copy)]
struct Case {
    tokens: usize,
    width: usize,
    kind: NormKind,
    deltas: usize,
    bias: bool,
    /// Added to the residual.
    mean: f32,
    /// Of the residual and its update.
    size: f32,
}

fn check(name: &str, case: Case) -> Check {
    Check::new(format!("norm/{name}"), move |rig| run(rig, case))
}

fn check_output(name: &str, tokens: usize, width: usize, size: f32) -> Check {
    Check::new(format!("norm/of an output, {name}"), move |rig| run_output(rig, tokens, width, size))
}

const PLAIN: Case = Case { tokens: 37, width: 72, kind: NormKind::Rms, deltas: 1, bias: false, mean: 0.0, size: 1.0 };
const LAYER: Case = Case { tokens: 7, kind: NormKind::Layer, bias: true, mean: 0.5, ..PLAIN };

pub fn checks() -> Vec<Check> {
    vec![
        check("with an update", PLAIN),
        check("without an update", Case { tokens: 9, width: 576, deltas: 0, ..PLAIN }),
        check("smallest", Case { tokens: 1, width: 8, ..PLAIN }),
        check("wide", Case { tokens: 3, width: 8200, ..PLAIN }),
        check("near epsilon", Case { tokens: 5, size: 0.002, ..PLAIN }),
        check("squares beyond f16", Case { tokens: 5, width: 1032, size: 5000.0, ..PLAIN }),
        check("two updates", Case { tokens: 5, deltas: 2, ..PLAIN }),
        check("LayerNorm", LAYER),
        check("LayerNorm, no bias or update", Case { bias: false, deltas: 0, ..LAYER }),
        check("LayerNorm, wide, two updates", Case { tokens: 2, width: 4104, deltas: 2, ..LAYER }),
        check("LayerNorm, mean far past the spread", Case { mean: 300.0, ..LAYER }),
        check_output("plain", 7, 72, 1.0),
        check_output("wide and large", 2, 4104, 100.0),
        check_output("near epsilon", 3, 8, 0.002),
    ]
}

pub fn large() -> Vec<Check> {
    vec![
        check("large", Case { tokens: 2000, width: 4096, ..PLAIN }),
        check("large LayerNorm", Case { tokens: 1000, width: 6144, ..LAYER }),
        check_output("large", 1000, 3840, 1.0),
    ]
}

pub fn inverse_rms(row: &[Estimate], epsilon: f32) -> Estimate {
    Estimate::exact(1) / (sum(row.len(), |i| row[i] * row[i]) / row.len() as f32 + epsilon).sqrt()
}

/// The gradient of a row before normalization, from `g`, the gradient of `unit`.
pub fn rms_gradient(g: &[Estimate], unit: &[Estimate], inverse_rms: Estimate) -> Vec<Estimate> {
    let mean = sum(g.len(), |i| g[i] * unit[i]) / g.len() as f32;
    g.iter().zip(unit).map(|(&g, &unit)| inverse_rms * (g - unit * mean)).collect()
}

/// A row, less its mean under LayerNorm.
fn centered(kind: NormKind, row: &[Estimate]) -> Vec<Estimate> {
    let mean = sum(row.len(), |i| row[i]) / row.len() as f32;
    row.iter().map(|&value| if kind == NormKind::Layer { value - mean } else { value }).collect()
}

fn run(rig: &mut Rig, Case { tokens, width, kind, deltas, bias, mean, size }: Case) -> Outcome {
    let (narrow, wide) = (Layout::strided(rig.act, tokens, width), Layout::strided(DType::F32, tokens, width));
    let act = Format::of(rig.act);
    rig.reserve(tokens)?;

    let noise = rig.noise(tokens, width, size);
    let before = Table::from_fn(tokens, width, |t, i| noise[t][i] + mean);
    let residual = rig.input("residual", wide, &before)?;
    let deltas = (0..deltas).map(|_| rig.noisy("delta", narrow.with_margin(8), size)).collect::<Outcome<Vec<_>>>()?;
    let (weight, weights) = rig.noisy("weight", Layout::dense(DType::F32, 1, width), 1.0)?;
    let (bias, biases) = bias.then(|| rig.noisy("bias", Layout::dense(DType::F32, 1, width), 1.0)).transpose()?.unzip();
    let op = Norm {
        kind,
        residual,
        delta: deltas.first().map(|delta| delta.0),
        second_delta: deltas.get(1).map(|delta| delta.0),
        weight,
        bias,
        epsilon: EPSILON,
        unit: rig.output("unit", narrow)?,
        inverse_rms: rig.output("inverse_rms", Layout::dense(DType::F32, tokens, 1))?,
        y: rig.output("y", narrow.with_margin(16))?,
    };
    rig.run(&[residual, op.unit, op.inverse_rms, op.y], |backend| backend.norm(op))?;
    let after =
        Table::from_fn(tokens, width, |t, i| deltas.iter().fold(before.at(t, i), |sum, delta| sum + delta.1[t][i]));
    rig.expect(residual, |t, i| after[t][i])?;
    let after: Vec<_> = (0..tokens).map(|t| centered(kind, &after[t])).collect();
    let inverse: Vec<_> = after.iter().map(|row| inverse_rms(row, EPSILON)).collect();
    rig.expect(op.inverse_rms, |t, _| inverse[t])?;
    rig.expect(op.unit, |t, i| after[t][i] * inverse[t])?;
    rig.expect(op.y, |t, i| {
        let weighted = (after[t][i] * inverse[t]).rounded(act) * weights[0][i];
        biases.as_ref().map_or(weighted, |biases| weighted + biases[0][i])
    })?;

    let (dy, dy_values) = rig.noisy("dy", narrow.with_margin(8), size.min(1.0))?;
    let (d_residual, before) = rig.noisy("d_residual", wide, size.max(1.0).recip())?;
    let d_delta = rig.output("d_delta", narrow.with_margin(16))?;
    let backward = NormBackward { kind, dy, weight, unit: op.unit, inverse_rms: op.inverse_rms, d_residual, d_delta };
    rig.run(&[d_residual, d_delta], |backend| backend.norm_backward(backward))?;
    let (unit, inverse) = (rig.values(op.unit), rig.values(op.inverse_rms));
    let row_gradient = |t| {
        let (g, unit): (Vec<_>, Vec<_>) =
            (0..width).map(|i| (dy_values.at(t, i) * weights[0][i], unit.at(t, i))).unzip();
        let gradient = rms_gradient(&g, &unit, inverse.at(t, 0));
        if kind == NormKind::Rms {
            return gradient;
        }
        let shift = sum(width, |i| g[i]) / width as f32 * inverse.at(t, 0);
        gradient.into_iter().map(|value| value - shift).collect()
    };
    let gradient: Vec<Vec<_>> = (0..tokens).map(row_gradient).collect();
    rig.expect(d_residual, |t, i| gradient[t][i] + before[t][i])?;
    rig.expect_bytes(d_delta, &rig.values(d_residual).encode(rig.act))
}

fn run_output(rig: &mut Rig, tokens: usize, width: usize, size: f32) -> Outcome {
    let layout = Layout::strided(rig.act, tokens, width);
    rig.reserve(tokens)?;
    let (x, input) = rig.noisy("x", layout, size)?;
    let (weight, weights) = rig.noisy("weight", Layout::dense(DType::F32, 1, width), 1.0)?;
    let op = OutputNorm { x, weight, epsilon: EPSILON, y: rig.output("y", layout.with_margin(16))? };
    rig.run(&[op.y], |backend| backend.output_norm(op))?;
    let input = Table::from_fn(tokens, width, |t, i| input.at(t, i));
    let inverse: Vec<_> = (0..tokens).map(|t| inverse_rms(&input[t], EPSILON)).collect();
    let unit = Table::from_fn(tokens, width, |t, i| input[t][i] * inverse[t]);
    rig.expect(op.y, |t, i| unit[t][i] * weights[0][i])?;

    let (gradient, dy) = rig.noisy("gradient", layout.with_margin(8), size.min(1.0))?;
    rig.run(&[gradient], |backend| backend.output_norm_backward(OutputNorm { y: gradient, ..op }))?;
    let g = Table::from_fn(tokens, width, |t, i| dy.at(t, i) * weights[0][i]);
    let expected: Vec<_> = (0..tokens).map(|t| rms_gradient(&g[t], &unit[t], inverse[t])).collect();
    rig.expect(gradient, |t, i| expected[t][i])
}
