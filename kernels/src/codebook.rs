//! The 8-bit dynamic codes of bitsandbytes, whose steps get finer with each of seven decades.

use std::sync::LazyLock;

/// 256 rising values up to 1, among them 0. A code is an index.
#[derive(Debug)]
pub struct Codebook {
    pub values: [f32; 256],
    /// Halfway from each value to the next.
    bounds: [f32; 256],
    /// By a float's upper half, the lowest code that such floats have. They span at most one bound.
    lowest_codes: Box<[u8; 1 << 16]>,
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
        let bounds: [f32; 256] =
            std::array::from_fn(|code| values.get(code + 1).map_or(f32::INFINITY, |next| (values[code] + next) / 2.0));
        let lowest_codes = Box::new(std::array::from_fn(|upper| {
            let [first, last] = [0, 0xffff].map(|lower| f32::from_bits((upper as u32) << 16 | lower));
            bounds.partition_point(|&bound| bound < first.min(last)) as u8
        }));
        Self { values: values.try_into().expect("254 middles, and two more"), bounds, lowest_codes }
    }

    /// The code of the nearest value.
    #[inline]
    pub fn nearest(&self, unit: f32) -> u8 {
        let lowest = self.lowest_codes[(unit.to_bits() >> 16) as usize];
        lowest + u8::from(self.bounds[usize::from(lowest)] < unit)
    }

    /// Gives the scale: `values[i]` is about `scale * self.values[codes[i]]`.
    #[inline(always)]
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
#[inline(always)]
pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

pub(crate) fn inverse(scale: f32) -> f32 {
    scale.max(1e-38).recip()
}
