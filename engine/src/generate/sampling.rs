//! From logits to the next token.

use luthier_spec::chat::ChatRequest;

use crate::random::Random;

#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// An answer also ends with the context.
    pub max_tokens: Option<usize>,
    /// 0 is greedy.
    pub temperature: f64,
    /// Draws from the fewest likeliest tokens that together have this probability.
    pub top_p: f64,
    pub seed: u64,
    /// The answer ends before the first of these texts.
    pub stop: Vec<String>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { max_tokens: None, temperature: 0.0, top_p: 1.0, seed: 0, stop: Vec::new() }
    }
}

impl Sampling {
    /// With the API's defaults. `fallback_seed` serves a request that has none.
    pub fn requested(request: &ChatRequest, fallback_seed: u64) -> Self {
        Self {
            max_tokens: request.max_completion_tokens.or(request.max_tokens).map(|tokens| tokens as usize),
            temperature: request.temperature.unwrap_or(1.0),
            top_p: request.top_p.unwrap_or(1.0),
            seed: request.seed.map_or(fallback_seed, i64::cast_unsigned),
            stop: request.stops().to_vec(),
        }
    }

    /// The sequence's token at `position`. The logits are finite.
    pub(super) fn choose(&self, logits: &[f32], position: usize) -> u32 {
        let likeliest =
            (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
        if self.temperature <= 0.0 {
            return likeliest as u32;
        }
        let weight = |logit: &f32| (f64::from(logit - logits[likeliest]) / self.temperature).exp();
        let mut candidates: Vec<(u32, f64)> = (0..).zip(logits.iter().map(weight)).collect();
        let mut total: f64 = candidates.iter().map(|&(_, weight)| weight).sum();
        if self.top_p < 1.0 {
            // Tokens below this cannot together reach into the nucleus, and are most of what there is to sort.
            let floor = ((1.0 - self.top_p) * total / logits.len() as f64).min(1.0);
            candidates.retain(|&(_, weight)| weight >= floor);
            candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
            candidates.truncate(reaching(&candidates, self.top_p * total) + 1);
            total = candidates.iter().map(|&(_, weight)| weight).sum();
        }
        let share = Random::new(self.seed, "sampling").fraction(position as u64);
        candidates[reaching(&candidates, share * total)].0
    }
}

/// The first candidate with which the weights sum to `mass`; the last, if rounding leaves them short.
fn reaching(candidates: &[(u32, f64)], mass: f64) -> usize {
    let mut sum = 0.0;
    let reached = candidates.iter().position(|&(_, weight)| {
        sum += weight;
        sum >= mass
    });
    reached.unwrap_or(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_temperature_and_the_nucleus() {
        let logits = [0.1_f32, 0.4, 0.2, 0.3].map(f32::ln);
        for (temperature, top_p, expected) in [
            (0.0, 1.0, [0.0, 1.0, 0.0, 0.0]),
            (1.0, 1.0, [0.1, 0.4, 0.2, 0.3]),
            (0.5, 1.0, [1.0 / 30.0, 16.0 / 30.0, 4.0 / 30.0, 9.0 / 30.0]),
            (1.0, 0.6, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (1.0, 0.0, [0.0, 1.0, 0.0, 0.0]),
        ] {
            let (sampling, mut shares) = (Sampling { temperature, top_p, ..Sampling::default() }, [0.0_f64; 4]);
            (0..20_000).for_each(|position| shares[sampling.choose(&logits, position) as usize] += 1.0 / 20_000.0);
            let close = |(share, expected): (&f64, f64)| (share - expected).abs() <= 0.02 * expected.sqrt();
            assert!(shares.iter().zip(expected).all(close), "{sampling:?}: {shares:?}");
        }
    }
}
