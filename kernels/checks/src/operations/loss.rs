//! Cross-entropy.

use luthier_kernels::{CrossEntropy, DType, Matrix, Targets};
use rand::RngExt;

use crate::estimate::{Estimate, Format, log_sum_exp};
use crate::rig::{Layout, Rig};
use crate::table::Table;
use crate::{Check, Outcome};

const WEIGHT: f32 = 0.37;
/// Targets of other chunks of the pass, on either side of these rows' own.
const OTHER_TARGETS: usize = 3;

#[derive(Clone, Copy)]
struct Case {
    rows: usize,
    vocabulary: usize,
    /// Rows have from one to this many targets.
    most_targets: usize,
    /// Makes a logit from noise of about 1.
    logit: fn(f32) -> f32,
    gradient: bool,
    weighted: bool,
}

const PLAIN: Case =
    Case { rows: 13, vocabulary: 1003, most_targets: 1, logit: |x| 3.0 * x, gradient: true, weighted: false };

fn check(name: &str, case: Case) -> Check {
    Check::new(format!("loss/{name}"), move |rig| run(rig, case))
}

pub fn checks() -> Vec<Check> {
    vec![
        check("odd vocabulary", PLAIN),
        check("one row", Case { rows: 1, vocabulary: 256, ..PLAIN }),
        check("tiny vocabulary", Case { vocabulary: 3, most_targets: 5, ..PLAIN }),
        check("several targets", Case { most_targets: 6, ..PLAIN }),
        check("hundreds of targets", Case { rows: 3, vocabulary: 77, most_targets: 2500, ..PLAIN }),
        check("wide", Case { rows: 3, vocabulary: 20_005, most_targets: 2, ..PLAIN }),
        check("ties", Case { vocabulary: 5001, most_targets: 4, logit: f32::round, ..PLAIN }),
        check("large logits", Case { logit: |x| 300.0 * x, most_targets: 3, ..PLAIN }),
        check("logits far below zero", Case { logit: |x| 3.0 * x - 500.0, ..PLAIN }),
        check("weighted targets", Case { weighted: true, most_targets: 6, ..PLAIN }),
        check("no gradient", Case { gradient: false, most_targets: 3, ..PLAIN }),
    ]
}

pub fn large() -> Vec<Check> {
    vec![check("large", Case { rows: 67, vocabulary: 151_936, most_targets: 3, ..PLAIN })]
}

/// The first and the last of a row's largest logits.
fn largest(logits: &[f32]) -> [usize; 2] {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    let mut words = (0..logits.len()).filter(|&word| logits[word] == most);
    let first = words.next().expect("a row has a largest logit");
    [first, words.next_back().unwrap_or(first)]
}

fn run(rig: &mut Rig, Case { rows, vocabulary, most_targets, logit, gradient, weighted }: Case) -> Outcome {
    rig.reserve(rows)?;
    let noise = rig.noise(rows, vocabulary, 1.0);
    let values = Table::from_fn(rows, vocabulary, |row, word| logit(noise[row][word]));
    let best: Vec<_> = (0..rows).map(|row| largest(&values[row])).collect();

    // (row, word): often a largest logit or the last word, which makes repeats too.
    let mut own = Vec::new();
    let mut starts = vec![OTHER_TARGETS as u32];
    for (row, &[first, last]) in best.iter().enumerate() {
        for _ in 0..rig.random.random_range(1..=most_targets) {
            let any = rig.random.random_range(0..vocabulary);
            own.push((row, [first, last, vocabulary - 1, any, any][rig.random.random_range(0..5)]));
        }
        starts.push((OTHER_TARGETS + own.len()) as u32);
    }
    let others = [0; OTHER_TARGETS];
    let words: Vec<u32> = others.into_iter().chain(own.iter().map(|&(_, word)| word as u32)).chain(others).collect();

    let (target_weights, weights) = rig.noisy("target_weights", Layout::dense(DType::F32, words.len(), 1), 1.0)?;
    let weight = |target: usize| weights.at(target, 0);

    let op = CrossEntropy {
        logits: rig.input("logits", Layout::strided(DType::F32, rows, vocabulary), &values)?,
        targets: Targets { starts: rig.indices("starts", &starts)?, tokens: rig.indices("tokens", &words)? },
        weight: WEIGHT,
        target_weights: weighted.then_some(target_weights),
        scores: rig.output("scores", Layout::dense(DType::F32, words.len(), 2))?,
        d_logits: gradient.then_some(rig.output("d_logits", Layout::strided(rig.act, rows, vocabulary))?),
    };
    let scores = op.scores.slice_rows(OTHER_TARGETS..OTHER_TARGETS + own.len());
    let written: Vec<_> = op.d_logits.map(Matrix::padded).into_iter().chain([scores]).collect();
    rig.run(&written, |backend| backend.cross_entropy(op))?;

    // A device may change a logit's base before it subtracts the largest.
    let logit = |row, word| values.at(row, word).rounded(Format::F32);
    let total = |row| log_sum_exp(&(0..vocabulary).map(|word| logit(row, word)).collect::<Vec<_>>());
    let totals: Vec<_> = (0..rows).map(total).collect();
    rig.expect(scores, |target, col| {
        let (row, word) = own[target];
        if col == 0 { totals[row] - logit(row, word) } else { Estimate::exact(word == best[row][0]) }
    })?;

    let Some(d_logits) = op.d_logits else { return Ok(()) };
    rig.expect(d_logits, |row, word| {
        let probability = (logit(row, word) - totals[row]).exp();
        let targets = starts[row] as usize..starts[row + 1] as usize;
        let hits = targets.clone().filter(|&target| words[target] as usize == word);
        // Counts are exact.
        let [all, hits]: [Estimate; 2] = match weighted {
            true => [targets.map(weight).sum(), hits.map(weight).sum()],
            false => [targets.len(), hits.count()].map(|count| Estimate::exact(count as f64)),
        };
        (probability * all - hits) * WEIGHT
    })?;
    rig.expect_zero(d_logits.padded().slice_cols(vocabulary..d_logits.padded().cols))
}
