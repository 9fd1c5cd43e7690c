//! LoRA dropout's masks. They are computed where they are used and never stored, from counters alone, so that neither
//! the split of a step into passes nor recomputation changes them.

use crate::{Lora, LoraPart};

/// Which input features one adapted projection keeps.
///
/// Features `2i` and `2i + 1` of a token share `mix(row_key + i * STRIDE)`. The first takes its lower half and the second
/// its upper, and each is kept if its half is at least `threshold`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mask {
    /// Sets this projection's masks apart from those of every other in the model.
    pub salt: u32,
    pub threshold: u32,
    /// Multiplies the features that are kept.
    pub scale: f32,
}

impl Mask {
    pub const STRIDE: u32 = 0x9e37_79b9;

    pub fn new(lora: &Lora, part: &LoraPart) -> Self {
        assert!((0.0..1.0).contains(&lora.dropout), "a dropout of {}", lora.dropout);
        Self {
            salt: Self::mix(part.a_offset as u32 ^ Self::STRIDE),
            threshold: (lora.dropout * 65536.0).round() as u32,
            scale: (1.0 - lora.dropout).recip(),
        }
    }

    /// For [`Linear::dropout_keys`](crate::Linear::dropout_keys). `row` is the row's place in its step.
    pub fn token_key(seed: u64, step: u64, row: usize, position: u32) -> u32 {
        let words = [seed as u32, (seed >> 32) as u32, step as u32, row as u32, position];
        words.into_iter().fold(0, |key: u32, word| Self::mix(key.wrapping_add(Self::STRIDE) ^ word))
    }

    /// MurmurHash3's finalizer.
    #[inline(always)]
    pub const fn mix(word: u32) -> u32 {
        let word = (word ^ word >> 16).wrapping_mul(0x85eb_ca6b);
        let word = (word ^ word >> 13).wrapping_mul(0xc2b2_ae35);
        word ^ word >> 16
    }

    #[inline(always)]
    pub const fn row_key(self, token_key: u32) -> u32 {
        Self::mix(token_key ^ self.salt)
    }

    /// Whether features `2 * pair` and `2 * pair + 1` are kept.
    #[inline(always)]
    pub const fn keeps_pair(self, row_key: u32, pair: u32) -> [bool; 2] {
        let bits = Self::mix(row_key.wrapping_add(pair.wrapping_mul(Self::STRIDE)));
        [bits & 0xffff >= self.threshold, bits >> 16 >= self.threshold]
    }

    /// What a feature is multiplied by: 0 or `scale`.
    pub fn factor(self, token_key: u32, feature: usize) -> f32 {
        if self.keeps_pair(self.row_key(token_key), (feature / 2) as u32)[feature % 2] { self.scale } else { 0.0 }
    }
}
