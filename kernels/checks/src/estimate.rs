//! Numbers that know how far rounding may have moved them.

use std::iter::Sum;
use std::ops::{Add, Div, Mul, Neg, Sub};

use luthier_kernels::DType;

/// A floating-point format, as far as rounding goes.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// The largest relative error of rounding to nearest.
    roundoff: f64,
    /// The absolute error near zero, where `roundoff` no longer holds.
    underflow: f64,
}

impl Format {
    /// Devices flush subnormals and clamp exponents a little above them.
    const NEGLIGIBLE: f64 = 1e-30;

    pub const F32: Self = Self::with_significant_bits(24);
    /// Operands are scaled into the format's range, so that underflow is lost beside the larger terms' rounding.
    pub const E4M3: Self = Self::with_significant_bits(4);

    const fn with_significant_bits(bits: u32) -> Self {
        Self { roundoff: 1.0 / (1 << bits) as f64, underflow: Self::NEGLIGIBLE }
    }

    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32,
            DType::Bf16 => Self::with_significant_bits(8),
            DType::F16 => Self { underflow: 2f64.powi(-25), ..Self::with_significant_bits(11) },
            DType::U32 => panic!("indices are not rounded"),
        }
    }

    /// Of an error spread evenly up to the largest that rounding `value` can make.
    fn variance(self, value: f64) -> f64 {
        value * value * (self.roundoff.powi(2) / 3.0) + self.underflow.powi(2) / 3.0
    }
}

/// The exact value of an expression, and the variance of the error in a device's result.
///
/// Every operator rounds to f32, and [`Estimate::rounded`] marks where a device may use a narrower format.
/// Errors are taken as independent, and propagate to first order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub value: f64,
    variance: f64,
}

/// The typical error of a fast `exp`, `ln` or `sqrt`, in f32 roundings.
const FUNCTION_ROUNDINGS: f64 = 4.0;

impl Estimate {
    pub fn exact(value: impl Into<f64>) -> Self {
        Self { value: value.into(), variance: 0.0 }
    }

    pub fn deviation(self) -> f64 {
        self.variance.sqrt()
    }

    pub fn rounded(self, format: Format) -> Self {
        Self { variance: self.variance + format.variance(self.value), ..self }
    }

    pub fn exp(self) -> Self {
        // Devices take powers of two, and the change of base rounds the argument.
        let value = self.value.exp();
        self.rounded(Format::F32).through(value, value)
    }

    pub fn ln(self) -> Self {
        self.rounded(Format::F32).through(self.value.ln(), 1.0 / self.value)
    }

    pub fn sqrt(self) -> Self {
        let root = self.value.sqrt();
        self.through(root, if root == 0.0 { 0.0 } else { 0.5 / root })
    }

    /// The normal distribution's `P(X < self)`. Devices take it from `1 + erf`, so it errs as a function's value of 1 does.
    pub fn normal_share(self) -> Self {
        let x = self.value.clamp(-8.0, 8.0);
        let density = (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
        // x + x^3 / 3 + x^5 / (3 * 5) + ...
        let terms = (1..150).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
        Self { value: 0.5 + density * terms.sum::<f64>(), ..self.through(1.0, density) }
    }

    /// The result of a function that has this value and slope here.
    fn through(self, value: f64, slope: f64) -> Self {
        Self { value, variance: self.variance * slope * slope + Format::F32.variance(FUNCTION_ROUNDINGS * value) }
    }
}

impl From<f32> for Estimate {
    fn from(value: f32) -> Self {
        Self::exact(value)
    }
}

impl Neg for Estimate {
    type Output = Self;

    fn neg(self) -> Self {
        Self { value: -self.value, ..self }
    }
}

impl<T: Into<Self>> Add<T> for Estimate {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        Self { value: self.value + other.value, variance: self.variance + other.variance }.rounded(Format::F32)
    }
}

impl<T: Into<Self>> Sub<T> for Estimate {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self.add(-other.into())
    }
}

impl<T: Into<Self>> Mul<T> for Estimate {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        let variance = self.variance * other.value.powi(2) + other.variance * self.value.powi(2);
        Self { value: self.value * other.value, variance }.rounded(Format::F32)
    }
}

impl<T: Into<Self>> Div<T> for Estimate {
    type Output = Self;

    /// By a fast reciprocal.
    fn div(self, other: T) -> Self {
        let other = other.into();
        self.mul(other.through(other.value.recip(), -other.value.powi(-2)))
    }
}

impl Sum for Estimate {
    /// In f32 and in any order. Each addition rounds a partial sum, which is about as large as the total
    /// or, where the terms cancel, as their root sum of squares.
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        let (mut total, mut squares, mut count) = (Self::default(), 0.0, 0.0);
        for term in terms {
            total.value += term.value;
            total.variance += term.variance;
            squares += term.value * term.value;
            count += 1.0;
        }
        total.variance += count * Format::F32.variance(total.value.abs().max(f64::sqrt(squares)));
        total
    }
}

/// `term(0) + ... + term(count - 1)`
pub fn sum(count: usize, term: impl Fn(usize) -> Estimate) -> Estimate {
    (0..count).map(term).sum()
}

pub fn dot<T: Copy + Into<Estimate>>(left: &[T], right: &[f32]) -> Estimate {
    left.iter().zip(right).map(|(&left, &right)| left.into() * right).sum()
}

/// `ln(sum(exp(values)))`, shifted by the largest value so that nothing overflows.
pub fn log_sum_exp(values: &[Estimate]) -> Estimate {
    let largest = Estimate::exact(values.iter().map(|value| value.value).fold(f64::MIN, f64::max));
    sum(values.len(), |i| (values[i] - largest).exp()).ln() + largest
}
