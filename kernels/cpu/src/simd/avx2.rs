use std::arch::x86_64::*;

use half::bf16;

use super::{MAX_LANES, Simd};

/// AVX2 with FMA.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx2(__m256);

operators!([] Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Avx2 {
    intrinsics! {
        fn bits(self) -> __m256i { _mm256_castps_si256(self.0) }
        fn from_bits(bits: __m256i) -> Self { Self(_mm256_castsi256_ps(bits)) }

        fn transpose_halves(self, other: Self) -> [Self; 2] {
            let (a, b) = (self.0, other.0);
            [Self(_mm256_permute2f128_ps::<0x20>(a, b)), Self(_mm256_permute2f128_ps::<0x31>(a, b))]
        }
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;

    intrinsics! {
        fn enter(work: impl FnOnce()) {
            #[target_feature(enable = "avx2,fma")]
            fn with_avx2(work: impl FnOnce()) {
                work();
            }
            with_avx2(work);
        }

        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn bits_to_exponent(self) -> Self { Self::from_bits(_mm256_slli_epi32::<23>(self.bits())) }
        fn first_of_pair(self) -> Self { Self::from_bits(_mm256_slli_epi32::<16>(self.bits())) }
        fn second_of_pair(self) -> Self { Self::from_bits(_mm256_and_si256(self.bits(), _mm256_set1_epi32(!0xffff))) }

        fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, limit.0)))
        }

        fn look_up(self, first_bit: u32, table: &[f32; 16]) -> Self {
            let indices = _mm256_srlv_epi32(self.bits(), _mm256_set1_epi32(first_bit as i32));
            let low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr()), indices);
            let high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table[8..].as_ptr()), indices);
            Self(_mm256_blendv_ps(low, high, Self::from_bits(_mm256_slli_epi32::<28>(indices)).0))
        }

        fn signed_byte(self, first_bit: u32) -> Self {
            let topmost = _mm256_sllv_epi32(self.bits(), _mm256_set1_epi32(24 - first_bit as i32));
            Self(_mm256_cvtepi32_ps(_mm256_srai_epi32::<24>(topmost)))
        }

        fn join(first: Self, second: Self) -> Self {
            Self::from_bits(_mm256_or_si256(_mm256_srli_epi32::<16>(first.bits()), second.bits()))
        }

        fn round_to_bf16(self) -> Self {
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(self.bits()), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(self.bits(), _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
            let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0);
            Self(_mm256_or_ps(Self::from_bits(rounded).0, is_nan)).second_of_pair()
        }

        fn narrow(self) -> Self {
            let values = _mm256_srli_epi32::<16>(self.round_to_bf16().bits());
            Self::from_bits(_mm256_permute4x64_epi64::<0x08>(_mm256_packus_epi32(values, values)))
        }

        fn interleave(self, second: Self) -> [Self; 2] {
            let low = Self::from_bits(_mm256_unpacklo_epi16(self.bits(), second.bits()));
            low.transpose_halves(Self::from_bits(_mm256_unpackhi_epi16(self.bits(), second.bits())))
        }

        fn transpose(rows: &mut [Self; MAX_LANES]) {
            // Each round interleaves rows that are two apart, and two rounds transpose four rows within each half.
            for four in rows[..8].as_chunks_mut::<4>().0 {
                for _ in 0..2 {
                    let [Self(a), Self(b), Self(c), Self(d)] = *four;
                    (four[0].0, four[1].0) = (_mm256_unpacklo_ps(a, c), _mm256_unpackhi_ps(a, c));
                    (four[2].0, four[3].0) = (_mm256_unpacklo_ps(b, d), _mm256_unpackhi_ps(b, d));
                }
            }
            for row in 0..4 {
                [rows[row], rows[row + 4]] = rows[row].transpose_halves(rows[row + 4]);
            }
        }

        fn widen(from: &[bf16]) -> Self {
            Self::from_bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(from[..8].as_ptr().cast()))).first_of_pair()
        }
    }
}
