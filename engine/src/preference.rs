//! Direct preference optimization (Rafailov et al., 2023), with the sigmoid loss.
//!
//! An answer's reward is `beta * (log p - log p_reference)`, and a pair's loss is `-log sigmoid(margin)`, where the
//! margin is the chosen answer's reward less the rejected one's.

use crate::scores::{Score, Tally};

/// The summed losses of each pair's two answers under the reference, by item. NaN until they have been computed.
///
/// A score's rounding depends on the pairs that shared its pass, so checkpoints keep these.
#[derive(Clone, Debug, Default)]
pub struct Reference(pub Vec<[f64; 2]>);

impl Reference {
    pub fn unknown(pairs: usize) -> Self {
        Self(vec![[f64::NAN; 2]; pairs])
    }

    pub fn knows(&self, items: &[usize]) -> bool {
        items.iter().all(|&item| !self.0[item][0].is_nan())
    }

    pub fn record(&mut self, items: &[usize], rows: &[Score]) {
        for (&item, answers) in items.iter().zip(rows.as_chunks::<2>().0) {
            self.0[item] = answers.map(|answer| answer.loss);
        }
    }

    pub fn of(&self, items: &[usize], beta: f64) -> Pairs {
        Pairs { beta, reference: items.iter().map(|&item| self.0[item]).collect() }
    }
}

/// A batch's pairs. Pair `i` has the rows `2i`, which is the chosen one, and `2i + 1`.
pub struct Pairs {
    beta: f64,
    reference: Vec<[f64; 2]>,
}

impl Pairs {
    fn rewards(&self, rows: &[Score], pair: usize) -> [f64; 2] {
        [0, 1].map(|side| self.beta * (self.reference[pair][side] - rows[2 * pair + side].loss))
    }

    /// The derivative of the pairs' mean loss by the loss of each target of `row`. Only its own pair need be scored.
    pub fn weight(&self, rows: &[Score], row: usize) -> f64 {
        let [chosen, rejected] = self.rewards(rows, row / 2);
        let size = self.beta / (1.0 + (chosen - rejected).exp()) / self.reference.len() as f64;
        if row.is_multiple_of(2) { size } else { -size }
    }

    pub fn add_to(&self, tally: &mut Tally, rows: &[Score]) {
        for pair in 0..self.reference.len() {
            let [chosen, rejected] = self.rewards(rows, pair);
            let margin = chosen - rejected;
            // `-log sigmoid`, in a form that cannot overflow.
            tally.loss.add((-margin).max(0.0) + (-margin.abs()).exp().ln_1p(), 1);
            tally.reward_chosen.add(chosen, 1);
            tally.reward_rejected.add(rejected, 1);
            tally.reward_margin.add(margin, 1);
            tally.reward_accuracy.add((margin > 0.0).into(), 1);
            tally.add_answer(rows[2 * pair]);
        }
    }
}
