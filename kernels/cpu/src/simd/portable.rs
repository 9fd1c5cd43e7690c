use std::array::from_fn;

use bytemuck::cast;
use half::bf16;

use super::{MAX_LANES, Simd};

const LANES: usize = 8;

/// Plain arrays, which the compiler turns into pairs of NEON or SSE registers.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Portable([f32; LANES]);

impl Portable {
    #[inline(always)]
    fn by_lane(value: impl Fn(usize) -> f32) -> Self {
        let mut lanes = [0.0; LANES];
        for (lane, slot) in lanes.iter_mut().enumerate() {
            *slot = value(lane);
        }
        Self(lanes)
    }

    #[inline(always)]
    fn map_bits(self, change: impl Fn(u32) -> u32) -> Self {
        Self::by_lane(|lane| f32::from_bits(change(self.0[lane].to_bits())))
    }
}

macro_rules! lanewise {
    ($($operator:ident $method:ident),*) => {$(
        impl std::ops::$operator for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::by_lane(|lane| self.0[lane].$method(other.0[lane]))
            }
        }
    )*};
}

lanewise!(Add add, Sub sub, Mul mul, Div div);

impl Simd for Portable {
    const LANES: usize = LANES;
    /// NEON has 32 registers, SSE 16.
    const TILE_VECTORS: usize = if cfg!(target_arch = "aarch64") { 2 } else { 1 };

    #[inline(always)]
    fn enter(work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // Where fusing is not in the base instruction set, it would be a library call.
        if cfg!(target_arch = "aarch64") {
            Self::by_lane(|lane| self.0[lane].mul_add(factor.0[lane], addend.0[lane]))
        } else {
            self * factor + addend
        }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.if_less(self, self, other)
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self::by_lane(|lane| self.0[lane].sqrt())
    }

    #[inline(always)]
    fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self::by_lane(|lane| if self.0[lane] < limit.0[lane] { then.0[lane] } else { otherwise.0[lane] })
    }

    #[inline(always)]
    fn bits_to_exponent(self) -> Self {
        self.map_bits(|bits| bits << 23)
    }

    #[inline(always)]
    fn look_up(self, first_bit: u32, table: &[f32; 16]) -> Self {
        self.map_bits(|bits| table[(bits >> first_bit) as usize % table.len()].to_bits())
    }

    #[inline(always)]
    fn signed_byte(self, first_bit: u32) -> Self {
        self.map_bits(|bits| f32::from((bits >> first_bit) as i8).to_bits())
    }

    #[inline(always)]
    fn first_of_pair(self) -> Self {
        self.map_bits(|bits| bits << 16)
    }

    #[inline(always)]
    fn second_of_pair(self) -> Self {
        self.map_bits(|bits| bits & !0xffff)
    }

    #[inline(always)]
    fn join(first: Self, second: Self) -> Self {
        Self::by_lane(|lane| f32::from_bits(first.0[lane].to_bits() >> 16 | second.0[lane].to_bits()))
    }

    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        self.map_bits(|bits| u32::from(bf16::from_f32(f32::from_bits(bits)).to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(self) -> Self {
        Self(cast([self.0.map(bf16::from_f32), [bf16::ZERO; LANES]]))
    }

    #[inline(always)]
    fn interleave(self, second: Self) -> [Self; 2] {
        let rows: [[u16; 2 * LANES]; 2] = cast([self.0, second.0]);
        let pairs: [[u16; 2]; 2 * LANES] = from_fn(|column| [rows[0][column], rows[1][column]]);
        cast::<_, [[f32; LANES]; 2]>(pairs).map(Self)
    }

    #[inline(always)]
    fn transpose(rows: &mut [Self; MAX_LANES]) {
        let before = *rows;
        for (column, row) in rows[..LANES].iter_mut().enumerate() {
            *row = Self::by_lane(|lane| before[lane].0[column]);
        }
    }

    #[inline(always)]
    fn widen(from: &[bf16]) -> Self {
        Self::by_lane(|lane| f32::from_bits(u32::from(from[lane].to_bits()) << 16))
    }
}
