//! The activations, gated and plain.

use std::f64::consts::PI;

use luthier_kernels::{Activation, Nonlinearity};

use crate::estimate::{Estimate, Format};
use crate::rig::{Layout, Rig};
use crate::{Check, Outcome};

const SWIGLU: (Nonlinearity, bool) = (Nonlinearity::Silu, true);

fn check(name: &str, kind: (Nonlinearity, bool), tokens: usize, width: usize, size: f32) -> Check {
    Check::new(format!("activation/{name}"), move |rig| run(rig, kind, tokens, width, size))
}

pub fn checks() -> Vec<Check> {
    let mut checks = vec![check("smallest", SWIGLU, 1, 8, 2.0), check("wide", SWIGLU, 3, 4104, 2.0)];
    let functions = [("silu", Nonlinearity::Silu), ("gelu", Nonlinearity::Gelu), ("tanh gelu", Nonlinearity::GeluTanh)];
    for (name, function) in functions {
        checks.extend([
            check(&format!("gated {name}"), (function, true), 37, 88, 2.0),
            check(&format!("plain {name}"), (function, false), 19, 88, 2.0),
            check(&format!("{name} past exp's range"), (function, true), 9, 136, 80.0),
        ]);
    }
    checks
}

pub fn large() -> Vec<Check> {
    vec![check("large", SWIGLU, 2000, 14336, 2.0), check("large gelu", (Nonlinearity::Gelu, false), 2000, 8192, 2.0)]
}

fn sigmoid(x: Estimate) -> Estimate {
    // Past this the result is negligible, and the square of the power would overflow.
    let x = if x.value < -200.0 { Estimate::exact(-200) } else { x };
    Estimate::exact(1) / ((-x).exp() + 1.0)
}

/// Each function is `x * open(x)`. Gives `open`, and the function's slope.
fn evaluate(function: Nonlinearity, x: Estimate) -> [Estimate; 2] {
    let (one, root) = (Estimate::exact(1), Estimate::exact((2.0 / PI).sqrt()).rounded(Format::F32));
    match function {
        Nonlinearity::Silu => [sigmoid(x), sigmoid(x) * (one + x * (one - sigmoid(x)))],
        Nonlinearity::Gelu => [x.normal_share(), x.normal_share() + x * root * 0.5 * (x * x * -0.5).exp()],
        Nonlinearity::GeluTanh => {
            let open = sigmoid(root * 2.0 * (x + x * x * x * 0.044715));
            [open, open + x * open * (one - open) * root * 2.0 * (one + x * x * 0.044715 * 3.0)]
        }
    }
}

fn run(rig: &mut Rig, (function, gated): (Nonlinearity, bool), tokens: usize, width: usize, size: f32) -> Outcome {
    let (act, half) = (Format::of(rig.act), Layout::strided(rig.act, tokens, width));
    rig.reserve(tokens)?;
    let (x, input) = rig.noisy("x", Layout::strided(rig.act, tokens, width << usize::from(gated)), size)?;
    let (dy, dy_values) = rig.noisy("dy", half, 1.0)?;
    let op = Activation { function, gated, x, y: rig.output("y", half.with_margin(16))? };

    let up = |t, i| if gated { input.at(t, width + i) } else { Estimate::exact(1) };
    rig.run(&[op.y], |backend| backend.activation(op))?;
    rig.expect_sample(op.y, |t, i| (input.at(t, i) * evaluate(function, input.at(t, i))[0]).rounded(act) * up(t, i))?;

    rig.run(&[x], |backend| backend.activation_backward(Activation { y: dy, ..op }))?;
    rig.expect_sample(x, |t, col| {
        let (gate, dy) = (input.at(t, col % width), dy_values.at(t, col % width));
        let [open, slope] = evaluate(function, gate);
        if col < width { dy * up(t, col) * slope } else { dy * gate * open }
    })
}
