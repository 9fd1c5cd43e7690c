//! The 8-bit dynamic codes of bitsandbytes, which spend their values evenly on each of seven decades' steps.

use std::sync::LazyLock;

/// 256 rising values up to 1, among them 0. A code is an index.
#[derive(Debug)]
pub struct Codebook {
    pub values: [f32; 256],
    /// Halfway between neighbours.
    bounds: [f32; 255],
}

impl Codebook {
    /// With either sign, the middles of `2^d` equal steps through decade `d`.
    pub fn signed() -> &'static Self {
        static BOOK: LazyLock<Codebook> = LazyLock::new(|| Codebook::new(middles(1).flat_map(|value| [value, -value])));
        &BOOK
    }

    /// The middles of twice as many steps.
    pub fn unsigned() -> &'static Self {
        static BOOK: LazyLock<Codebook> = LazyLock::new(|| Codebook::new(middles(2)));
        &BOOK
    }

    fn new(middles: impl Iterator<Item = f32>) -> Self {
        let mut values: Vec<f32> = middles.chain([0.0, 1.0]).collect();
        values.sort_by(f32::total_cmp);
        let bounds = std::array::from_fn(|code| (values[code] + values[code + 1]) / 2.0);
        Self { values: values.try_into().expect("254 middles, and two more"), bounds }
    }

    /// The code of the nearest value.
    #[inline]
    pub fn nearest(&self, unit: f32) -> u8 {
        let below = |code: usize, half: usize| code + half * usize::from(self.bounds[code + half - 1] < unit);
        [128, 64, 32, 16, 8, 4, 2, 1].into_iter().fold(0, below) as u8
    }

    /// Gives the scale: `values[i]` is about `scale * self.values[codes[i]]`.
    pub fn encode(&self, values: &[f32], codes: &mut [u8]) -> f32 {
        let scale = largest_magnitude(values);
        let inverse = inverse(scale);
        codes.iter_mut().zip(values).for_each(|(code, value)| *code = self.nearest(value * inverse));
        scale
    }

    #[inline]
    pub fn decode(&self, code: u8, scale: f32) -> f32 {
        self.values[usize::from(code)] * scale
    }
}

fn middles(first_steps: i32) -> impl Iterator<Item = f32> {
    (0..7).flat_map(move |decade| {
        let steps = first_steps << decade;
        let middle = move |step: i32| 0.1 + 0.9 * (f64::from(step) + 0.5) / f64::from(steps);
        (0..steps).map(move |step| (middle(step) * 10f64.powi(decade - 6)) as f32)
    })
}

/// By their bits, which order as magnitudes do and keep a NaN.
pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

pub(crate) fn inverse(scale: f32) -> f32 {
    scale.max(1e-38).recip()
}
