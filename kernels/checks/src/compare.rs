//! Whether a device's results lie within their references' rounding error.

use rayon::prelude::*;

use crate::estimate::{Estimate, Format};
use crate::table::Table;

/// A sample meets each row and each column at least this many times.
const SAMPLES_PER_LINE: usize = 2;
/// A smaller matrix is compared whole even where a sample would do.
const SAMPLE_ABOVE: usize = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Whole,
    /// For references that cost a long sum an element. Every element must still be finite.
    Sample,
}

/// The expected element at a row and a column.
pub trait Reference: Fn(usize, usize) -> Estimate + Sync {}

impl<F: Fn(usize, usize) -> Estimate + Sync> Reference for F {}

/// The most that the root mean square of `count` errors may be, in standard deviations.
///
/// One element gets 8, which chance does not reach. Many get 2, which leaves room for errors that go together
/// but exposes a slight bias that no single element would.
pub fn limit(count: usize) -> f64 {
    2.0 + 6.0 / (count as f64).sqrt()
}

fn elements(rows: usize, cols: usize, coverage: Coverage) -> Vec<(usize, usize)> {
    if coverage == Coverage::Whole || rows * cols <= SAMPLE_ABOVE {
        return (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))).collect();
    }
    // A large prime stride scatters the other coordinate over the tiles.
    let scattered = |i: usize, size: usize| i * 1_000_003 % size;
    let by_row = (0..rows * SAMPLES_PER_LINE).map(move |i| (i % rows, scattered(i, cols)));
    let by_col = (0..cols * SAMPLES_PER_LINE).map(move |i| (scattered(i, rows), i % cols));
    by_row.chain(by_col).collect()
}

pub fn all_finite(table: &Table) -> Result<(), String> {
    match table.values.iter().position(|value| !value.is_finite()) {
        Some(index) => Err(format!("[{}, {}] is {}", index / table.cols, index % table.cols, table.values[index])),
        None => Ok(()),
    }
}

/// The worst error as a fraction of its limit, or what is wrong. `actual` was stored in `format`.
pub fn compare(actual: &Table, format: Format, coverage: Coverage, reference: impl Reference) -> Result<f64, String> {
    all_finite(actual)?;
    let elements = elements(actual.rows, actual.cols, coverage);
    let expected: Vec<_> = elements.par_iter().map(|&(row, col)| reference(row, col).rounded(format)).collect();
    let (count, mut squares, mut worst) = (elements.len(), 0.0, 0f64);
    for ((row, col), expected) in elements.into_iter().zip(expected) {
        let found = actual[row][col];
        let (value, deviation) = (expected.value, expected.deviation());
        assert!(value.is_finite() && deviation.is_finite(), "the reference at [{row}, {col}] is {expected:?}");
        let error = (f64::from(found) - value).abs() / deviation;
        if error > limit(1) {
            return Err(format!("[{row}, {col}] is {found:e}, not {value:.7e} within {:.1e}", limit(1) * deviation));
        }
        squares += error * error;
        worst = worst.max(error / limit(1));
    }
    let overall = (squares / count as f64).sqrt() / limit(count);
    if overall > 1.0 {
        return Err(format!("is off throughout, by {overall:.1} times what rounding allows"));
    }
    Ok(worst.max(overall))
}

#[cfg(test)]
mod tests {
    use luthier_kernels::DType;

    use super::*;

    fn reference(row: usize, col: usize) -> Estimate {
        Estimate::exact(2.0 + ((row * 1000 + col) as f64).sin())
    }

    /// Compares the reference itself, in bf16, after `spoil` has had each element.
    fn verdict(coverage: Coverage, spoil: impl Fn(usize, usize, f32) -> f32 + Sync) -> Result<f64, String> {
        let (rows, cols) = (300, 400);
        let table = Table::from_fn(rows, cols, |row, col| spoil(row, col, reference(row, col).value as f32));
        let stored = Table::decode(DType::Bf16, rows, cols, &table.encode(DType::Bf16));
        compare(&stored, Format::of(DType::Bf16), coverage, reference)
    }

    #[test]
    fn rounding_alone_passes() {
        let worst = verdict(Coverage::Whole, |_, _, value| value).unwrap();
        assert!((0.2..0.5).contains(&worst), "{worst}");
    }

    #[test]
    fn one_nan_fails_even_outside_the_sample() {
        let spoil = |row, col, value| if (row, col) == (7, 9) { f32::NAN } else { value };
        assert_eq!(verdict(Coverage::Sample, spoil).unwrap_err(), "[7, 9] is NaN");
    }

    #[test]
    fn one_element_three_percent_off_fails() {
        let spoil = |row, col, value| if (row, col) == (299, 399) { value * 1.03 } else { value };
        assert!(verdict(Coverage::Whole, spoil).unwrap_err().starts_with("[299, 399]"));
    }

    #[test]
    fn a_sample_finds_one_wrong_row_or_column() {
        assert!(verdict(Coverage::Sample, |row, _, value| if row == 123 { 0.0 } else { value }).is_err());
        assert!(verdict(Coverage::Sample, |_, col, value| if col == 321 { 0.0 } else { value }).is_err());
    }

    #[test]
    fn a_bias_within_each_elements_limit_fails() {
        assert!(verdict(Coverage::Whole, |_, _, value| value * 1.006).unwrap_err().starts_with("is off throughout"));
    }
}
