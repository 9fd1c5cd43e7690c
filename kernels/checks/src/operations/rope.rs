//! Rotary positions, with or without normalized heads.

use luthier_kernels::{DType, HeadNorm, Rope, TokenTree};

use super::norm::{inverse_rms, rms_gradient};
use crate::estimate::{Estimate, Format};
use crate::rig::{Layout, Rig};
use crate::table::Table;
use crate::{Check, Outcome, trees};

/// Large enough beside the inputs that leaving it out shows.
const EPSILON: f32 = 0.1;

#[derive(Clone, Copy)]
struct Case {
    query_heads: usize,
    kv_heads: usize,
    head_size: usize,
    /// The features of a head that turn.
    rotary: usize,
    norm: bool,
}

const fn whole(head_size: usize) -> Case {
    Case { query_heads: 3, kv_heads: 1, head_size, rotary: head_size, norm: false }
}

fn check(name: &str, tree: TokenTree, case: Case) -> Check {
    Check::new(format!("rope/{name}"), move |rig| run(rig, &tree, case))
}

pub fn checks() -> Vec<Check> {
    let few = || trees::short_rows(3, 4);
    let mut checks = vec![
        check("nested prefixes", trees::nested(), Case { query_heads: 4, kv_heads: 2, ..whole(64) }),
        check("one token", trees::one_row(1), Case { norm: true, ..whole(128) }),
        check("partial", few(), Case { rotary: 24, ..whole(96) }),
        check("partial, head norm", few(), Case { rotary: 32, norm: true, ..whole(80) }),
        check("many heads", few(), Case { query_heads: 36, kv_heads: 9, norm: true, ..whole(64) }),
    ];
    for size in [8, 24, 80, 96, 128, 256] {
        checks.push(check(&format!("head size {size}"), few(), whole(size)));
        checks.push(check(&format!("head size {size}, head norm"), few(), Case { norm: true, ..whole(size) }));
    }
    checks
}

pub fn large() -> Vec<Check> {
    vec![check("large", trees::model_sized(), Case { query_heads: 16, kv_heads: 8, norm: true, ..whole(128) })]
}

/// Cosines, then sines, scaled as some context extensions do.
fn angles(positions: usize, half: usize) -> Table {
    Table::from_fn(positions, 2 * half, |position, i| {
        let angle = 0.3 + position as f32 * 100f32.powf(-((i % half) as f32) / half as f32);
        1.2 * if i < half { angle.cos() } else { angle.sin() }
    })
}

/// Turns a head by one row of the table: forwards if `direction` is 1, and backwards if it is -1.
fn rotate(head: &[Estimate], angles: &[f32], direction: f32) -> Vec<Estimate> {
    let (half, mut turned) = (angles.len() / 2, head.to_vec());
    for i in 0..half {
        let (cos, sin) = (angles[i], direction * angles[half + i]);
        turned[i] = head[i] * cos - head[half + i] * sin;
        turned[half + i] = head[half + i] * cos + head[i] * sin;
    }
    turned
}

fn run(rig: &mut Rig, tree: &TokenTree, Case { query_heads, kv_heads, head_size, rotary, norm }: Case) -> Outcome {
    let (tokens, heads, act) = (tree.len(), query_heads + kv_heads, Format::of(rig.act));
    let layout = Layout::strided(rig.act, tokens, heads * head_size);
    rig.reserve(tokens)?;
    rig.backend.set_tree(tree)?;

    let angles = angles(tree.positions.iter().copied().fold(0, u32::max) as usize + 1, rotary / 2);
    let table = rig.input("table", Layout::dense(DType::F32, angles.rows, rotary), &angles)?;
    let (weights, weight_values) = rig.noisy("weights", Layout::dense(DType::F32, 2, head_size), 1.0)?;
    let norm = norm.then_some(HeadNorm { weights, epsilon: EPSILON, raw: rig.output("raw", layout)? });
    // The values' columns lie to the right in a real pass.
    let (qk, input) = rig.noisy("qk", layout.with_margin(kv_heads * head_size), 1.0)?;
    let (d_qk, d_output) = rig.noisy("d_qk", layout.with_margin(8), 1.0)?;

    let op = Rope { qk, query_heads, head_size, table, norm };
    let written: Vec<_> = norm.iter().map(|norm| norm.raw).chain([qk]).collect();
    rig.run(&written, |backend| backend.rope(op))?;
    rig.run(&[d_qk], |backend| backend.rope_backward(Rope { qk: d_qk, ..op }))?;
    if let Some(norm) = norm {
        rig.expect_bytes(norm.raw, &input.encode(rig.act))?;
    }

    let reference = |t: usize, head: usize| {
        let features = |table: &Table| (0..head_size).map(|i| table.at(t, head * head_size + i)).collect::<Vec<_>>();
        let (raw, angles) = (features(&input), &angles[tree.positions[t] as usize]);
        let d_turned = rotate(&features(&d_output), angles, -1.0);
        if norm.is_none() {
            return (rotate(&raw, angles, 1.0), d_turned);
        }
        let weights = &weight_values[usize::from(head >= query_heads)];
        let weigh =
            |head: &[Estimate]| head.iter().zip(weights).map(|(&x, &w)| (x * w).rounded(act)).collect::<Vec<_>>();
        let inverse = inverse_rms(&raw, EPSILON);
        let unit: Vec<_> = raw.iter().map(|&x| x * inverse).collect();
        (rotate(&weigh(&unit), angles, 1.0), rms_gradient(&weigh(&d_turned), &unit, inverse))
    };
    let expected = Table::from_fn(tokens, heads, reference);
    rig.expect(qk, |t, i| expected[t][i / head_size].0[i % head_size])?;
    rig.expect(d_qk, |t, i| expected[t][i / head_size].1[i % head_size])
}
