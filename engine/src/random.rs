//! Counter-based random numbers: each is a pure function of the seed, the purpose and its index.

use xxhash_rust::xxh3::xxh3_64_with_seed;

pub struct Random(u64);

impl Random {
    pub fn new(seed: u64, purpose: &str) -> Self {
        Self(xxh3_64_with_seed(purpose.as_bytes(), seed))
    }

    pub fn at(&self, counter: u64) -> u64 {
        xxh3_64_with_seed(&counter.to_le_bytes(), self.0)
    }

    /// Uniform in `(0, 1]`.
    pub fn fraction(&self, counter: u64) -> f64 {
        ((self.at(counter) >> 11) + 1) as f64 / (1_u64 << 53) as f64
    }

    /// Uniform in `[-1, 1)`.
    pub fn symmetric(&self, counter: u64) -> f32 {
        (self.at(counter) >> 40) as f32 / (1 << 23) as f32 - 1.0
    }
}
