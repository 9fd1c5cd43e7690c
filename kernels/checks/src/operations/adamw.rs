//! Clipping and the optimizer's step.

use luthier_kernels::{AdamW, BufferId, DType, Matrix, Moment, MomentFormat};

use crate::compare::limit;
use crate::estimate::{Estimate, Format, sum};
use crate::rig::{Layout, Rig};
use crate::table::Table;
use crate::{Check, Outcome};

#[derive(Clone, Copy)]
struct Case {
    count: usize,
    moments: MomentFormat,
    /// The first of two steps. Before step 1 the moments are zero.
    step: u64,
    max_norm: f32,
    unscale: f32,
    /// Replaces the last gradient in the first step, which must then change nothing.
    spoiled: Option<f32>,
}

const PLAIN: Case =
    Case { count: 5016, moments: MomentFormat::F32, step: 7, max_norm: 1e3, unscale: 1.0, spoiled: None };
const NARROW: Case = Case { moments: MomentFormat::Blockwise, ..PLAIN };
const BLOCK: usize = MomentFormat::BLOCK;

fn check(name: &str, case: Case) -> Check {
    Check::new(format!("adamw/{name}"), move |rig| run(rig, case))
}

pub fn checks() -> Vec<Check> {
    vec![
        check("first step", Case { step: 1, ..PLAIN }),
        check("smallest", Case { count: 8, ..PLAIN }),
        check("clipped", Case { max_norm: 0.3, count: 70_008, ..PLAIN }),
        check("clipping off", Case { max_norm: f32::INFINITY, step: 100_000, ..PLAIN }),
        check("scaled loss", Case { max_norm: 0.3, unscale: 1.0 / 1024.0, ..PLAIN }),
        check("infinite gradient", Case { spoiled: Some(f32::NEG_INFINITY), ..PLAIN }),
        check("NaN gradient", Case { spoiled: Some(f32::NAN), max_norm: f32::INFINITY, ..PLAIN }),
        check("8 bits, first step", Case { step: 1, count: 8, ..NARROW }),
        check("8 bits, clipped", Case { max_norm: 0.3, ..NARROW }),
        check("8 bits, NaN gradient", Case { spoiled: Some(f32::NAN), count: 512, ..NARROW }),
    ]
}

pub fn large() -> Vec<Check> {
    vec![
        check("large", Case { count: 4_000_008, max_norm: 1.0, ..PLAIN }),
        check("large, 8 bits", Case { count: 5_000_008, ..NARROW }),
    ]
}

fn run(rig: &mut Rig, Case { count, moments, step, max_norm, unscale, spoiled }: Case) -> Outcome {
    let flat = Layout::dense(DType::F32, 1, count);
    rig.reserve(1)?;
    let history = if step == 1 { 0.0 } else { 0.02 };
    let roots = rig.noise(1, count, history);
    let squares = Table::from_fn(1, count, |_, i| roots[0][i].powi(2));
    let means = rig.noise(1, count, history);
    let mut moment = |name, moment, values: &Table| -> Outcome<Matrix> {
        let Matrix { dtype, cols, .. } = moments.matrix(BufferId(0), 0, count);
        let matrix = rig.output(name, Layout::dense(dtype, 1, cols))?;
        rig.write(matrix, &moments.encode(moment, &values.values)).map(|()| matrix)
    };
    let op = AdamW {
        moments,
        first_moment: moment("first_moment", Moment::First, &means)?,
        second_moment: moment("second_moment", Moment::Second, &squares)?,
        parameters: rig.noisy("parameters", flat, 0.1)?.0,
        gradients: rig.output("gradients", flat)?,
        norm: rig.output("norm", Layout::dense(DType::F32, 1, 1))?,
        step,
        learning_rate: 3e-3,
        beta1: 0.9,
        beta2: 0.999,
        epsilon: 1e-8,
        weight_decay: 0.1,
        max_norm,
        unscale,
    };
    for (step, spoiled) in [(step, spoiled), (step + 1, None)] {
        let mut gradients = rig.noise(1, count, 0.02 / unscale);
        // A's gradient is zero while B is, and epsilon decides the step of a tiny one.
        gradients.values[0] = 0.0;
        gradients.values[1] *= 1e-6;
        gradients.values[count - 1] = spoiled.unwrap_or(gradients.values[count - 1]);
        rig.write(op.gradients, &gradients.encode(DType::F32))?;
        let op = AdamW { step, ..op };
        if spoiled.is_some() { skipped_step(rig, op) } else { applied_step(rig, op, &gradients) }?;
        rig.expect_zero(op.gradients)?;
    }
    Ok(())
}

fn skipped_step(rig: &mut Rig, op: AdamW) -> Outcome {
    rig.run(&[op.gradients, op.norm], |backend| backend.adamw(op))?;
    if rig.values(op.norm)[0][0].is_finite() {
        return Err(rig.mismatch(op.norm, "is finite, though a gradient is not"));
    }
    Ok(())
}

fn applied_step(rig: &mut Rig, op: AdamW, gradients: &Table) -> Outcome {
    let (p, cols) = (rig.values(op.parameters), gradients.cols);
    let [m, v] = [(Moment::First, op.first_moment), (Moment::Second, op.second_moment)].map(|(moment, matrix)| Table {
        rows: 1,
        cols,
        values: op.moments.decode(moment, &rig.bytes(matrix), cols),
    });
    rig.run(&[op.parameters, op.gradients, op.first_moment, op.second_moment, op.norm], |backend| backend.adamw(op))?;

    let setting = |value: f64| Estimate::exact(value).rounded(Format::F32);
    let unscaled = |i| gradients.at(0, i) * op.unscale;
    let norm = sum(gradients.cols, |i| unscaled(i) * unscaled(i)).sqrt();
    rig.expect(op.norm, |_, _| norm)?;

    let clipped = norm.value + 1e-6 > f64::from(op.max_norm);
    let clip = if clipped { Estimate::exact(op.max_norm) / (norm + 1e-6) } else { Estimate::exact(1) };
    let g = |i| unscaled(i) * clip;
    let average =
        |beta: f64, old: Estimate, new: Estimate| setting(beta) * old + (Estimate::exact(1) - setting(beta)) * new;
    let first = |i| average(op.beta1, m.at(0, i), g(i));
    let second = |i| average(op.beta2, v.at(0, i), g(i) * g(i));
    if op.moments == MomentFormat::F32 {
        rig.expect(op.first_moment, |_, i| first(i))?;
        rig.expect(op.second_moment, |_, i| second(i))?;
    } else {
        expect_blockwise(rig, op.first_moment, Moment::First, &Table::from_fn(1, cols, |_, i| first(i)).values)?;
        expect_blockwise(rig, op.second_moment, Moment::Second, &Table::from_fn(1, cols, |_, i| second(i)).values)?;
    }

    let [first_bias, second_bias] = [op.beta1, op.beta2].map(|beta| setting(1.0 - beta.powf(op.step as f64)));
    rig.expect(op.parameters, |_, i| {
        let direction = first(i) / first_bias / ((second(i) / second_bias).sqrt() + setting(op.epsilon));
        p.at(0, i) * setting(1.0 - op.learning_rate * op.weight_decay) - direction * setting(op.learning_rate)
    })
}

/// Each scale must be its block's largest magnitude, and each code the nearest to some value that rounding allows.
fn expect_blockwise(rig: &mut Rig, matrix: Matrix, moment: Moment, expected: &[Estimate]) -> Outcome {
    let scales = Matrix { dtype: DType::F32, ..matrix.slice_cols(expected.len() / 4..matrix.cols) };
    rig.expect(scales, |_, block| {
        let magnitudes = expected[block * BLOCK..].iter().take(BLOCK).map(|&it| if it.value < 0.0 { -it } else { it });
        magnitudes.max_by(|a, b| a.value.total_cmp(&b.value)).expect("no block is empty")
    })?;
    let (scales, codes, book) = (rig.values(scales), rig.bytes(matrix), &moment.codebook().values);
    for (index, (&expected, &code)) in expected.iter().zip(&codes).enumerate() {
        let unit = expected / scales[0][index / BLOCK];
        let distance = |value: &f32| (f64::from(*value) - unit.value).abs();
        let least = book.iter().map(distance).fold(f64::MAX, f64::min);
        if distance(&book[usize::from(code)]) > least + 2.0 * limit(1) * unit.deviation() {
            return Err(
                rig.mismatch(matrix, &format!("has code {code} at {index}, not the nearest to {:e}", unit.value))
            );
        }
    }
    Ok(())
}
