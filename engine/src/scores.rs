//! From each target's score to a step's or an evaluation's figures.

use std::iter::Sum;
use std::ops::AddAssign;

use crate::pass::Pass;

/// Sums over targets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    pub targets: usize,
    pub loss: f64,
    /// The targets that were the model's first choice.
    pub correct: usize,
}

impl AddAssign for Score {
    fn add_assign(&mut self, other: Self) {
        self.targets += other.targets;
        self.loss += other.loss;
        self.correct += other.correct;
    }
}

impl Sum for Score {
    fn sum<I: Iterator<Item = Self>>(scores: I) -> Self {
        let mut total = Self::default();
        scores.for_each(|score| total += score);
        total
    }
}

#[derive(Clone, Debug, Default)]
pub struct Scores {
    /// In the order in which the rows were given for packing.
    pub rows: Vec<Score>,
    /// Of the last update.
    pub grad_norm: f64,
}

impl Scores {
    /// `values` holds each of the pass's targets' loss, and 1 where it was the first choice.
    pub fn add(&mut self, pass: &Pass, values: &[[f32; 2]]) {
        for (&row, &[loss, correct]) in pass.target_rows.iter().zip(values) {
            self.rows.resize(self.rows.len().max(row as usize + 1), Score::default());
            self.rows[row as usize] += Score { targets: 1, loss: loss.into(), correct: usize::from(correct == 1.0) };
        }
    }

    pub fn total(&self) -> Score {
        self.rows.iter().copied().sum()
    }
}

/// A mean in the making.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    sum: f64,
    count: usize,
}

impl Mean {
    pub fn add(&mut self, sum: f64, count: usize) {
        (self.sum, self.count) = (self.sum + sum, self.count + count);
    }

    /// None of no values.
    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.value())
    }

    pub fn value(self) -> f64 {
        self.sum / self.count as f64
    }
}

/// The figures of any number of rows or pairs. Only pairs have rewards.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub loss: Mean,
    pub token_accuracy: Mean,
    pub exact_match: Mean,
    pub reward_chosen: Mean,
    pub reward_rejected: Mean,
    pub reward_margin: Mean,
    pub reward_accuracy: Mean,
}

impl Tally {
    pub fn add_row(&mut self, row: Score) {
        self.loss.add(row.loss, row.targets);
        self.add_answer(row);
    }

    /// Counts an answer that the model should give towards the accuracies.
    pub fn add_answer(&mut self, row: Score) {
        self.token_accuracy.add(row.correct as f64, row.targets);
        self.exact_match.add((row.correct == row.targets).into(), 1);
    }
}
