use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::{MAX_LANES, Simd};

/// With `BF16`, products of bf16 and rounding to it are single instructions.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx512<const BF16: bool>(__m512);

operators!([const BF16: bool] Avx512<BF16>:
    Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

/// Indices of 16-bit elements that alternate between those from `first` on and those from `second` on.
const fn alternating(first: u16, second: u16) -> __m512i {
    let mut indices = [[0; 2]; 16];
    let mut lane = 0;
    while lane < 16 {
        indices[lane] = [first + lane as u16, second + lane as u16];
        lane += 1;
    }
    // SAFETY: both are 64 bytes of integers.
    unsafe { transmute::<[[u16; 2]; 16], __m512i>(indices) }
}

impl<const BF16: bool> Avx512<BF16> {
    intrinsics! {
        fn bits(self) -> __m512i { _mm512_castps_si512(self.0) }
        fn from_bits(bits: __m512i) -> Self { Self(_mm512_castsi512_ps(bits)) }
        fn pairs(self) -> __m512bh { transmute::<__m512, __m512bh>(self.0) }
    }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const BF16_PRODUCTS: bool = BF16;

    intrinsics! {
        fn enter(work: impl FnOnce()) {
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
            fn plain(work: impl FnOnce()) {
                work();
            }
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
            fn with_bf16(work: impl FnOnce()) {
                work();
            }
            if BF16 { with_bf16(work) } else { plain(work) }
        }

        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn bits_to_exponent(self) -> Self { Self::from_bits(_mm512_slli_epi32::<23>(self.bits())) }
        fn first_of_pair(self) -> Self { Self::from_bits(_mm512_slli_epi32::<16>(self.bits())) }
        fn second_of_pair(self) -> Self { Self::from_bits(_mm512_and_si512(self.bits(), _mm512_set1_epi32(!0xffff))) }

        fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, limit.0), otherwise.0, then.0))
        }

        fn look_up(self, first_bit: u32, table: &[f32; 16]) -> Self {
            let indices = _mm512_srlv_epi32(self.bits(), _mm512_set1_epi32(first_bit as i32));
            Self(_mm512_permutexvar_ps(indices, _mm512_loadu_ps(table.as_ptr())))
        }

        fn signed_byte(self, first_bit: u32) -> Self {
            let topmost = _mm512_sllv_epi32(self.bits(), _mm512_set1_epi32(24 - first_bit as i32));
            Self(_mm512_cvtepi32_ps(_mm512_srai_epi32::<24>(topmost)))
        }

        fn join(first: Self, second: Self) -> Self {
            Self::from_bits(_mm512_or_si512(_mm512_srli_epi32::<16>(first.bits()), second.bits()))
        }

        fn round_to_bf16(self) -> Self {
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(self.bits()), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(self.bits(), _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0);
            Self::from_bits(_mm512_mask_set1_epi32(rounded, is_nan, -1)).second_of_pair()
        }

        fn narrow(self) -> Self {
            Self::from_bits(_mm512_castsi256_si512(if BF16 {
                transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(self.0))
            } else {
                _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(self.round_to_bf16().bits()))
            }))
        }

        fn pair(first: Self, second: Self) -> Self {
            if !BF16 {
                return Self::join(first.round_to_bf16(), second.round_to_bf16());
            }
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second.0, first.0));
            Self::from_bits(_mm512_permutexvar_epi16(const { alternating(0, 16) }, halves))
        }

        fn dot_pairs(self, left: Self, right: Self) -> Self {
            assert!(BF16);
            Self(_mm512_dpbf16_ps(self.0, right.pairs(), left.pairs()))
        }

        fn interleave(self, second: Self) -> [Self; 2] {
            [
                Self::from_bits(_mm512_permutex2var_epi16(self.bits(), const { alternating(0, 32) }, second.bits())),
                Self::from_bits(_mm512_permutex2var_epi16(self.bits(), const { alternating(16, 48) }, second.bits())),
            ]
        }

        fn transpose(rows: &mut [Self; MAX_LANES]) {
            // Within 128-bit quarters first, four rows at a time; then the quarters themselves.
            for four in rows.as_chunks_mut::<4>().0 {
                let [Self(a), Self(b), Self(c), Self(d)] = *four;
                let (ab_low, ab_high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
                four[0].0 = _mm512_shuffle_ps::<0x44>(ab_low, cd_low);
                four[1].0 = _mm512_shuffle_ps::<0xee>(ab_low, cd_low);
                four[2].0 = _mm512_shuffle_ps::<0x44>(ab_high, cd_high);
                four[3].0 = _mm512_shuffle_ps::<0xee>(ab_high, cd_high);
            }
            for row in 0..4 {
                let (a, b, c, d) = (rows[row].0, rows[row + 4].0, rows[row + 8].0, rows[row + 12].0);
                let (ab_low, ab_high) = (_mm512_shuffle_f32x4::<0x44>(a, b), _mm512_shuffle_f32x4::<0xee>(a, b));
                let (cd_low, cd_high) = (_mm512_shuffle_f32x4::<0x44>(c, d), _mm512_shuffle_f32x4::<0xee>(c, d));
                rows[row].0 = _mm512_shuffle_f32x4::<0x88>(ab_low, cd_low);
                rows[row + 4].0 = _mm512_shuffle_f32x4::<0xdd>(ab_low, cd_low);
                rows[row + 8].0 = _mm512_shuffle_f32x4::<0x88>(ab_high, cd_high);
                rows[row + 12].0 = _mm512_shuffle_f32x4::<0xdd>(ab_high, cd_high);
            }
        }

        fn widen(from: &[bf16]) -> Self {
            Self::from_bits(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..16].as_ptr().cast()))).first_of_pair()
        }

        fn load_part(from: &[u8]) -> Self {
            Self::from_bits(_mm512_maskz_loadu_epi8((1 << (from.len() % 64)) - 1, from.as_ptr().cast()))
        }

        fn store_part(self, to: &mut [u8]) {
            _mm512_mask_storeu_epi8(to.as_mut_ptr().cast(), (1 << (to.len() % 64)) - 1, self.bits());
        }
    }
}
