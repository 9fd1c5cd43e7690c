//! Softmax attention over a tree, forward and backward, and over a cache.

use luthier_kernels::{Attention, AttentionGradients, AttentionShape, CachedAttention, DType, Reservation, TokenTree};
use rayon::prelude::*;

use crate::estimate::{Estimate, Format, dot, log_sum_exp, sum};
use crate::rig::{Layout, Rig};
use crate::table::Table;
use crate::{Check, Outcome, trees};

#[derive(Clone, Copy)]
struct Case {
    shape: AttentionShape,
    alibi: bool,
    /// The reference starts at this key and value head. The results of those before need only be finite.
    first_compared: usize,
}

impl Case {
    fn new(query_heads: usize, kv_heads: usize, head_size: usize) -> Self {
        let scale = 1.5 / (head_size as f32).sqrt();
        let shape = AttentionShape { query_heads, kv_heads, head_size, scale, window: None };
        Self { shape, alibi: false, first_compared: 0 }
    }

    fn window(self, window: u32) -> Self {
        Self { shape: AttentionShape { window: Some(window), ..self.shape }, ..self }
    }

    fn scale(self, scale: f32) -> Self {
        Self { shape: AttentionShape { scale, ..self.shape }, ..self }
    }

    fn alibi(self) -> Self {
        Self { alibi: true, ..self }
    }

    fn last_group_only(self) -> Self {
        Self { first_compared: self.shape.kv_heads - 1, ..self }
    }
}

/// Runs each tree in turn on the same back end.
fn check<const PASSES: usize>(name: &str, trees: [TokenTree; PASSES], case: Case) -> Check {
    Check::new(format!("attention/{name}"), move |rig| {
        let tokens = trees.iter().map(TokenTree::len).fold(0, usize::max);
        rig.backend.reserve(Reservation { tokens, attention: case.shape })?;
        trees.iter().try_for_each(|tree| run(rig, tree, case))
    })
}

/// The last `new` tokens of a row.
fn check_cached(name: &str, new: usize, length: u32, case: Case) -> Check {
    Check::new(format!("attention/cached, {name}"), move |rig| run_cached(rig, new, &trees::one_row(length), case))
}

pub fn checks() -> Vec<Check> {
    let one_head = Case::new(1, 1, 64);
    // Late rows see the first keys, but none of a long stretch between.
    let far_prefix = trees::segments([(0, 210), (5, 60), (3, 20)]);
    let mut checks = vec![
        check("one token", [trees::one_row(1)], Case::new(2, 1, 64)),
        check("whole tiles", [trees::segments([(0, 128), (64, 64), (0, 64)])], one_head),
        check("several tiles", [trees::one_row(269)], one_head),
        check("nested prefixes", [trees::nested()], Case::new(2, 2, 64)),
        check("far prefix", [far_prefix.clone()], one_head),
        check("short rows", [trees::short_rows(0, 50)], Case::new(2, 1, 64)),
        check("short rows under a prefix", [trees::short_rows(70, 45)], Case::new(2, 1, 64)),
        check("grouped heads", [trees::small()], Case::new(6, 2, 64)),
        check("one key head", [trees::small()], Case::new(5, 1, 64)),
        check("groups of five", [trees::one_row(200)], Case::new(10, 2, 24)),
        check("a group of seven wide heads", [trees::one_row(70)], Case::new(7, 1, 136)),
        check("window", [trees::nested()], Case::new(2, 1, 64).window(19)),
        check("window of one", [trees::small()], one_head.window(1)),
        check("window over tiles", [far_prefix], one_head.window(70)),
        check("window past the rows", [trees::small()], one_head.window(u32::MAX)),
        check("alibi", [trees::nested()], Case::new(4, 2, 64).alibi()),
        check("alibi, window, odd head size", [trees::nested()], Case::new(3, 1, 24).alibi().window(30)),
        check("scores past exp's range", [trees::small()], one_head.scale(6.0)),
        check("long row, late branch", [trees::segments([(0, 2150), (3, 20)])], Case::new(1, 1, 8).window(9)),
        Check::new("attention/overflow shows", overflow),
        check("a new tree", [trees::small(), trees::one_row(20), trees::short_rows(9, 25)], one_head),
        check_cached("first token", 1, 1, one_head),
        check_cached("grouped heads", 1, 131, Case::new(6, 2, 64)),
        check_cached("a whole prompt", 11, 11, Case::new(2, 1, 80)),
        check_cached("alibi, window", 3, 90, Case::new(3, 1, 24).alibi().window(70)),
        check_cached("scores past exp's range", 2, 70, Case::new(1, 1, 256).scale(3.0).window(u32::MAX)),
    ];
    let sized = |size| check(&format!("head size {size}"), [trees::nested()], Case::new(2, 1, size));
    checks.extend([8, 24, 80, 96, 128, 256].map(sized));
    checks
}

pub fn large() -> Vec<Check> {
    vec![
        check("large", [trees::model_sized()], Case::new(16, 8, 128).last_group_only()),
        check("large, one row", [trees::one_row(2000)], Case::new(32, 32, 96).window(700).last_group_only()),
        check("large, short rows", [trees::short_rows(300, 560)], Case::new(9, 3, 64).last_group_only()),
        check("large, one head", [trees::segments([(0, 850), (700, 30)])], Case::new(1, 1, 128).window(200)),
        check("large heads", [trees::model_sized()], Case::new(4, 4, 256).window(512).last_group_only()),
        check_cached("large", 2, 4000, Case::new(32, 8, 128)),
    ]
}

/// Random operands, and the slopes: 0 without ALiBi.
fn operands(
    rig: &mut Rig,
    tree: &TokenTree,
    Case { shape, alibi, .. }: Case,
) -> Outcome<(Attention, AttentionGradients, Table)> {
    let (tokens, AttentionShape { query_heads, kv_heads, head_size, .. }) = (tree.len(), shape);
    let all_heads = Layout::strided(rig.act, tokens, (query_heads + 2 * kv_heads) * head_size);
    let query_wide = Layout::strided(rig.act, tokens, query_heads * head_size);
    let per_query = Layout::dense(DType::F32, tokens, query_heads);
    rig.backend.set_tree(tree)?;

    let slopes = Table::from_fn(1, query_heads, |_, head| if alibi { 0.4f32.powi(head as i32 + 1) } else { 0.0 });
    let op = Attention {
        shape,
        slopes: alibi.then_some(rig.input("slopes", Layout::dense(DType::F32, 1, query_heads), &slopes)?),
        qkv: rig.noisy("qkv", all_heads, 1.0)?.0,
        out: rig.output("out", query_wide.with_margin(16))?,
        statistics: rig.output("statistics", per_query)?,
    };
    let gradients = AttentionGradients {
        d_out: rig.noisy("d_out", query_wide, 1.0)?.0,
        d_qkv: rig.output("d_qkv", all_heads.with_margin(24))?,
        scratch: rig.output("scratch", per_query)?,
    };
    Ok((op, gradients, slopes))
}

fn forward_and_backward(rig: &mut Rig, op: Attention, gradients: AttentionGradients) -> Outcome {
    rig.run(&[op.out, op.statistics], |backend| backend.attention(op))?;
    rig.run(&[gradients.d_qkv, gradients.scratch], |backend| backend.attention_backward(op, gradients))
}

/// Loss scaling learns of an overflow from a gradient that is not finite, so none may saturate.
fn overflow(rig: &mut Rig) -> Outcome {
    let (tree, case) = (trees::one_row(40), Case::new(1, 1, 64).scale(1e-3));
    rig.backend.reserve(Reservation { tokens: tree.len(), attention: case.shape })?;
    let (op, gradients, _) = operands(rig, &tree, case)?;
    let nearly_largest = if rig.act == DType::F16 { 6e4 } else { 3e38 };
    rig.write(gradients.d_out, &Table::from_fn(tree.len(), 64, |_, _| nearly_largest).encode(rig.act))?;
    forward_and_backward(rig, op, gradients)?;
    // Attention is almost even, so the first value's gradient is 1 + 1/2 + ... + 1/40 times as large.
    let first_value = gradients.d_qkv.first_rows(1).slice_cols(128..192);
    if rig.values(first_value).values.iter().any(|gradient| gradient.is_finite()) {
        return Err(rig.mismatch(first_value, "a gradient past the format's range is finite"));
    }
    Ok(())
}

fn run(rig: &mut Rig, tree: &TokenTree, case: Case) -> Outcome {
    let Case { shape, first_compared, .. } = case;
    let AttentionShape { query_heads, kv_heads, head_size, .. } = shape;
    let (op, gradients, slopes) = operands(rig, tree, case)?;
    forward_and_backward(rig, op, gradients)?;

    let group = query_heads / kv_heads;
    let columns = |head: usize| head * head_size..(head + 1) * head_size;
    for kv_head in first_compared..kv_heads {
        let (key_columns, value_columns) = (columns(query_heads + kv_head), columns(query_heads + kv_heads + kv_head));
        let mut heads = Vec::new();
        for head in kv_head * group..(kv_head + 1) * group {
            let inputs = Head {
                q: rig.values(op.qkv.slice_cols(columns(head))),
                k: rig.values(op.qkv.slice_cols(key_columns.clone())),
                v: rig.values(op.qkv.slice_cols(value_columns.clone())),
                d_out: rig.values(gradients.d_out.slice_cols(columns(head))),
                slope: slopes[0][head],
            };
            let expected = inputs.reference(tree, shape, Format::of(rig.act));
            rig.expect(op.out.slice_cols(columns(head)), |t, i| expected.queries[t].out[i])?;
            rig.expect(gradients.d_qkv.slice_cols(columns(head)), |t, i| expected.queries[t].dq[i])?;
            heads.push(expected);
        }
        rig.expect(gradients.d_qkv.slice_cols(key_columns), |t, i| sum(group, |head| heads[head].dk[t][i]))?;
        rig.expect(gradients.d_qkv.slice_cols(value_columns), |t, i| sum(group, |head| heads[head].dv[t][i]))?;
    }
    rig.expect_finite(op.out)?;
    rig.expect_finite(gradients.d_qkv)
}

fn run_cached(rig: &mut Rig, new: usize, row: &TokenTree, case: Case) -> Outcome {
    let (shape @ AttentionShape { query_heads, kv_heads, head_size, .. }, first) = (case.shape, row.len() - new);
    rig.backend.reserve(Reservation { tokens: row.len(), attention: shape })?;
    let (Attention { slopes, qkv, out, .. }, gradients, slope_values) = operands(rig, row, case)?;
    let heads = |first: usize, count: usize| qkv.slice_cols(first * head_size..(first + count) * head_size);
    let op = CachedAttention {
        shape,
        slopes,
        queries: heads(0, query_heads).slice_rows(first..row.len()),
        keys: heads(query_heads, kv_heads),
        values: heads(query_heads + kv_heads, kv_heads),
        out: out.first_rows(new),
    };
    rig.run(&[op.out], |backend| backend.cached_attention(op))?;
    for head in 0..query_heads {
        let key_head = query_heads + head / (query_heads / kv_heads);
        let [q, k, v] = [head, key_head, key_head + kv_heads].map(|head| rig.values(heads(head, 1)));
        let d_out = rig.values(gradients.d_out.slice_cols(0..head_size));
        let inputs = Head { q, k, v, d_out, slope: slope_values[0][head] };
        let expected: Vec<_> =
            (first..row.len()).map(|query| inputs.query(query, row, shape, Format::F32).out).collect();
        rig.expect(op.out.slice_cols(head * head_size..(head + 1) * head_size), |t, i| expected[t][i])?;
    }
    Ok(())
}

/// What one query head reads, each `[T, head_size]`.
struct Head {
    q: Table,
    k: Table,
    v: Table,
    d_out: Table,
    slope: f32,
}

/// Weights of the rows of a table, as `(row, weight)`.
type Weights = Vec<(usize, Estimate)>;

struct Query {
    /// The probability of each key that it sees, and the gradient of that key's score.
    p: Weights,
    ds: Weights,
    out: Vec<Estimate>,
    dq: Vec<Estimate>,
}

struct Expected {
    queries: Vec<Query>,
    /// Each `[T][head_size]`.
    dk: Vec<Vec<Estimate>>,
    dv: Vec<Vec<Estimate>>,
}

fn mix(weights: &Weights, table: &Table) -> Vec<Estimate> {
    (0..table.cols).map(|i| weights.iter().map(|&(row, weight)| weight * table[row][i]).sum()).collect()
}

impl Head {
    fn reference(&self, tree: &TokenTree, shape: AttentionShape, act: Format) -> Expected {
        let queries: Vec<_> =
            (0..tree.len()).into_par_iter().map(|query| self.query(query, tree, shape, act)).collect();
        let mix_by_key = |weights: fn(&Query) -> &Weights, table: &Table| {
            let mut by_key = vec![Weights::new(); tree.len()];
            for (index, query) in queries.iter().enumerate() {
                weights(query).iter().for_each(|&(key, weight)| by_key[key].push((index, weight)));
            }
            by_key.par_iter().map(|weights| mix(weights, table)).collect()
        };
        Expected { dk: mix_by_key(|query| &query.ds, &self.q), dv: mix_by_key(|query| &query.p, &self.d_out), queries }
    }

    /// The probabilities, the output and the scores' gradients may be rounded to `act`, as tensor cores need.
    fn query(&self, query: usize, tree: &TokenTree, shape: AttentionShape, act: Format) -> Query {
        let Self { q, k, v, d_out, slope } = self;
        let distance = |key: usize| tree.positions[query] - tree.positions[key];
        let sees = |&key: &usize| query < tree.reach[key] as usize && shape.window.is_none_or(|w| distance(key) < w);
        let keys: Vec<usize> = (0..=query).filter(sees).collect();
        let score =
            |&key: &usize| dot(&q[query], &k[key]) * shape.scale - Estimate::exact(*slope) * distance(key) as f32;
        let scores: Vec<_> = keys.iter().map(score).collect();
        let total = log_sum_exp(&scores);
        let p: Weights = keys.into_iter().zip(scores.iter().map(|&score| (score - total).exp().rounded(act))).collect();
        let out = mix(&p, v);

        // The mean of dp under p, which equals d_out . out.
        let mean = sum(v.cols, |i| out[i].rounded(act) * d_out[query][i]);
        let score_gradient = |&(key, p): &(usize, Estimate)| {
            let dp = dot(&d_out[query], &v[key]);
            (key, ((p * (dp - mean)).rounded(act) * shape.scale).rounded(act))
        };
        let ds = p.iter().map(score_gradient).collect();
        Query { dq: mix(&ds, k), p, ds, out }
    }
}
