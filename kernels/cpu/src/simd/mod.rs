//! The vector operations that every kernel is written in.
//!
//! A vector type is named only by [`dispatch!`](crate::isa::dispatch), for an instruction set that the processor
//! has. That is what makes its methods safe to call. They are fast only when inlined into [`Simd::enter`], so
//! functions and closures that use them are `#[inline(always)]`.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;
use half::bf16;
use luthier_kernels::DType;

/// Defines inlined methods that consist of intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: the processor has this type's instructions, and memory is touched only within references.
            unsafe { $body }
        }
    )*};
}

/// Implements `+`, `-`, `*` and `/` on a wrapper of a register type.
#[cfg(target_arch = "x86_64")]
macro_rules! operators {
    ($generics:tt $vector:ty: $($operator:ident $method:ident $intrinsic:ident),*) => {
        $(operators!(@one $generics $vector, $operator $method $intrinsic);)*
    };
    (@one [$($generics:tt)*] $vector:ty, $operator:ident $method:ident $intrinsic:ident) => {
        impl<$($generics)*> std::ops::$operator for $vector {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod math;
pub mod portable;

pub const MAX_LANES: usize = 16;

/// What a product takes from each operand in one step: one f32, or two bf16 that are neighbours in the sum.
pub type Word = u32;

/// A number format in memory. In registers, everything is f32.
pub trait Element: Pod + Send + Sync {
    const DTYPE: DType;
    const PER_WORD: usize = size_of::<Word>() / size_of::<Self>();
    const IS_F32: bool = Self::PER_WORD == 1;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;
}

impl Element for bf16 {
    const DTYPE: DType = DType::Bf16;
}

/// `LANES` words, laid out like an array. Arithmetic takes them as f32.
pub trait Simd: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    const LANES: usize;
    /// The widest tile of a product whose sums fit the registers.
    const TILE_VECTORS: usize;
    /// Whether [`Simd::dot_pairs`] exists.
    const BF16_PRODUCTS: bool = false;

    /// Runs `work`, compiled for this instruction set.
    fn enter(work: impl FnOnce());

    fn splat(value: f32) -> Self;
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `other` where either is NaN.
    fn max(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self;
    /// Moves each lane's lowest bits into its exponent.
    fn bits_to_exponent(self) -> Self;

    /// `table` at the four bits of each word from `first_bit` on.
    fn look_up(self, first_bit: u32, table: &[f32; 16]) -> Self;
    /// The eight bits of each word from `first_bit` on, as a signed number.
    fn signed_byte(self, first_bit: u32) -> Self;

    /// The first bf16 of each word, as f32.
    fn first_of_pair(self) -> Self;
    fn second_of_pair(self) -> Self;
    /// Words of two values that are exact in bf16.
    fn join(first: Self, second: Self) -> Self;
    /// To the nearest bf16, ties to even.
    fn round_to_bf16(self) -> Self;
    /// The lanes as bf16, in the vector's first half.
    fn narrow(self) -> Self;
    /// Takes both as rows of bf16, and pairs them column by column.
    fn interleave(self, second: Self) -> [Self; 2];
    /// Transposes the first `LANES` vectors.
    fn transpose(rows: &mut [Self; MAX_LANES]);
    /// Exactly `LANES` values.
    fn widen(from: &[bf16]) -> Self;

    /// Words of two values, rounded.
    #[inline(always)]
    fn pair(first: Self, second: Self) -> Self {
        Self::join(first.round_to_bf16(), second.round_to_bf16())
    }

    /// `self` plus the dot product of each lane's two pairs.
    fn dot_pairs(self, _left: Self, _right: Self) -> Self {
        unreachable!("only with BF16_PRODUCTS")
    }

    /// Less than a vector, filled up with zeros.
    #[inline(always)]
    fn load_part(from: &[u8]) -> Self {
        let mut words = [0; MAX_LANES];
        if !from.is_empty() {
            copy_part(from, bytemuck::cast_slice_mut(&mut words));
        }
        // SAFETY: no vector is longer than `words`.
        unsafe { Self::read(words.as_ptr()) }
    }

    /// The vector's first bytes, into less than a vector.
    #[inline(always)]
    fn store_part(self, to: &mut [u8]) {
        copy_part(&bytemuck::cast_slice(&self.to_array())[..to.len()], to);
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// # Safety
    /// `LANES` words can be read there, at any alignment.
    #[inline(always)]
    unsafe fn read(from: *const Word) -> Self {
        // SAFETY: the caller's promise; any bits are a vector.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// # Safety
    /// `LANES` elements can be written there.
    #[inline(always)]
    unsafe fn write<E: Element>(self, to: *mut E) {
        let elements = if E::IS_F32 { self } else { self.narrow() };
        // SAFETY: the caller's promise; the vector starts with that many elements.
        unsafe { to.copy_from_nonoverlapping((&raw const elements).cast(), Self::LANES) }
    }

    /// The first bytes of `from` as they are, filled up with zeros.
    #[inline(always)]
    fn load_bits<T: Pod>(from: &[T]) -> Self {
        if size_of_val(from) >= size_of::<Self>() {
            // SAFETY: the slice holds a vector.
            unsafe { Self::read(from.as_ptr().cast()) }
        } else {
            Self::load_part(bytemuck::cast_slice(from))
        }
    }

    #[inline(always)]
    fn store_bits(self, to: &mut [Word]) {
        self.store::<f32>(bytemuck::cast_slice_mut(to));
    }

    /// The first `LANES` elements, or all of a shorter slice and then zeros.
    #[inline(always)]
    fn load<E: Element>(from: &[E]) -> Self {
        if E::IS_F32 {
            Self::load_bits(from)
        } else if from.len() >= Self::LANES {
            Self::widen(bytemuck::cast_slice(&from[..Self::LANES]))
        } else {
            Self::zero().interleave(Self::load_part(bytemuck::cast_slice(from)))[0]
        }
    }

    /// Into the first `LANES` elements, or all of a shorter slice.
    #[inline(always)]
    fn store<E: Element>(self, to: &mut [E]) {
        if to.len() >= Self::LANES {
            // SAFETY: the slice is that long.
            unsafe { self.write(to.as_mut_ptr()) }
        } else {
            if E::IS_F32 { self } else { self.narrow() }.store_part(bytemuck::cast_slice_mut(to));
        }
    }

    /// The lanes, then zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector is longer than `lanes`.
        unsafe { self.write(lanes.as_mut_ptr()) };
        lanes
    }

    /// Combines the lanes in a fixed order.
    #[inline(always)]
    fn reduce(self, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = self.to_array();
        for level in (0..Self::LANES.ilog2()).rev() {
            for lane in 0..1 << level {
                lanes[lane] = combine(lanes[lane], lanes[lane + (1 << level)]);
            }
        }
        lanes[0]
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.reduce(f32::add)
    }
}

#[cold]
fn copy_part(from: &[u8], to: &mut [u8]) {
    to[..from.len()].copy_from_slice(from);
}

/// Where each vector of a row of `len` elements starts.
#[inline(always)]
pub fn vectors<V: Simd>(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(V::LANES)).map(|index| index * V::LANES)
}

pub const CACHE_LINE: usize = 64;

/// Asks for the cache line at any address, valid or not. Only x86 has a stable intrinsic for this.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[inline(always)]
pub fn prefetch_slice<T>(slice: &[T]) {
    let start = slice.as_ptr().cast::<u8>();
    for line in 0..(start.addr() % CACHE_LINE + size_of_val(slice)).div_ceil(CACHE_LINE) {
        prefetch(start.wrapping_add(line * CACHE_LINE));
    }
}

/// Keeps a stream well ahead of a loop that is too busy for the hardware to do so.
#[inline(always)]
pub fn prefetch_ahead<T>(stream: &[T]) {
    prefetch(stream.as_ptr().wrapping_byte_add(4096));
}
