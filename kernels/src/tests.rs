//! The quantized formats against bitsandbytes, whose values `bench/quantization.py` wrote, and dropout's statistics.

use serde_json::Value;

use crate::{
    Codebook, DType, HostMatrix, Int8Matrix, Lora, LoraPart, Mask, Moment, MomentFormat, Nf4Matrix, Nf4Scales,
};

const ROWS: usize = 200;
const COLS: usize = 168;

fn expected(pointer: &str) -> Vec<f32> {
    let all: Value = serde_json::from_str(include_str!("bitsandbytes.json")).unwrap();
    serde_json::from_value(all.pointer(pointer).unwrap().clone()).unwrap()
}

fn noise(index: usize, decades: usize) -> f32 {
    let bits = index * index * 40503 % 65521;
    ((bits % 256 * 2) as f32 - 255.0) / 256.0 / 8f32.powi((bits / 256 % decades) as i32)
}

fn with_weights<T>(quantize: impl Fn(HostMatrix) -> T) -> T {
    let weight = |index| noise(index, 1) * ((1 + index / COLS % 23) * (3 + index % COLS % 31)) as f32 / 4096.0;
    let values: Vec<f32> = (0..ROWS * COLS).map(weight).collect();
    let bytes = HostMatrix::from_f32(ROWS, COLS, &values).to_bytes(DType::Bf16);
    quantize(HostMatrix { dtype: DType::Bf16, rows: ROWS, cols: COLS, bytes: &bytes })
}

fn checksums<T: Copy + Into<i32>>(codes: &[T]) -> Vec<f32> {
    let checksum = |row: &[T]| row.iter().zip(1..).map(|(&code, place)| code.into() * place).sum::<i32>() as f32;
    codes.chunks(codes.len() / ROWS).map(checksum).collect()
}

fn floats(codes: &[u8]) -> Vec<f32> {
    codes.iter().copied().map(f32::from).collect()
}

fn rounded_to_bf16(values: Vec<f32>) -> Vec<f32> {
    values.into_iter().map(|value| half::bf16::from_f32(value).to_f32()).collect()
}

/// Within a few f32 roundings.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 3.0 * f32::EPSILON * expected.abs(), "{found} is not {expected}");
    }
}

#[test]
fn nf4_has_the_codes_and_values_of_bitsandbytes() {
    let double = with_weights(Nf4Matrix::quantize);
    let Nf4Scales::Double { codes, group_scales, offset } = &double.scales else { panic!("scales are quantized") };
    assert_eq!(checksums(&double.codes), expected("/nf4/codes"));
    assert_eq!(floats(codes), expected("/nf4/absmax"));
    assert_close(group_scales, &expected("/nf4/nested_absmax"));
    assert_close(&[*offset], &expected("/nf4/offset"));
    assert_eq!(rounded_to_bf16(double.dequantize(0..1)), expected("/nf4/first_row"));

    let plain = Nf4Matrix { scales: Nf4Scales::Plain(expected("/nf4/plain_absmax")), ..double };
    assert!(plain.is_whole());
    assert_eq!(rounded_to_bf16(plain.dequantize(0..1)), expected("/nf4/plain_first_row"));
}

#[test]
fn int8_has_the_codes_and_values_of_bitsandbytes() {
    let matrix = with_weights(Int8Matrix::quantize);
    assert_eq!(checksums(&matrix.codes), expected("/int8/codes"));
    assert_close(&matrix.dequantize(0..1), &expected("/int8/first_row"));
}

#[test]
fn int8_keeps_a_row_of_zeros_and_shows_a_row_that_is_not_finite() {
    let values = [[0.0; 8], [1.0, f32::NAN, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]];
    let matrix = Int8Matrix::quantize(HostMatrix::from_f32(2, 8, values.as_flattened()));
    assert_eq!(matrix.dequantize(0..1), [0.0; 8]);
    assert!(matrix.dequantize(1..2).iter().all(|value| value.is_nan()));
}

#[test]
fn blockwise_moments_have_the_codes_of_bitsandbytes() {
    for (index, moment) in [Moment::First, Moment::Second].into_iter().enumerate() {
        let values: Vec<f32> = (0..600).map(|at| noise(at, 4).powi(1 + index as i32)).collect();
        let bytes = MomentFormat::Blockwise.encode(moment, &values);
        let [codes, scales, book] =
            ["state", "absmax", "qmap"].map(|name| expected(&format!("/moments/{index}/{name}")));
        assert_close(&moment.codebook().values, &book);
        assert_eq!(floats(&bytes[..values.len()]), codes);
        let decoded =
            codes.iter().enumerate().map(|(at, &code)| book[code as usize] * scales[at / MomentFormat::BLOCK]);
        assert_close(&MomentFormat::Blockwise.decode(moment, &bytes, values.len()), &decoded.collect::<Vec<_>>());
    }
}

#[test]
fn masks_drop_their_share_and_differ_independently_with_every_counter() {
    const SHARE: f32 = 0.3;
    const FEATURES: usize = 1 << 16;
    let dropped = |[seed, step, row, position, a_offset, shift]: [usize; 6]| -> Vec<bool> {
        let lora = Lora { rank: 1, scale: 1.0, dropout: SHARE, parts: Vec::new() };
        let mask = Mask::new(&lora, &LoraPart { outputs: 0..8, a_offset: 8 * a_offset, b_offset: 0 });
        let key = Mask::token_key(seed as u64, step as u64, row, position as u32);
        (shift..shift + FEATURES).map(|feature| mask.factor(key, feature) == 0.0).collect()
    };
    let assert_share = |count: usize, share: f32| {
        let deviation = (share * (1.0 - share) / FEATURES as f32).sqrt();
        assert!((count as f32 / FEATURES as f32 - share).abs() < 4.0 * deviation, "{count} is not {share} of all");
    };
    let first = dropped([0; 6]);
    for counter in 0..6 {
        let other = dropped(std::array::from_fn(|index| usize::from(index == counter)));
        assert_share(other.iter().filter(|&&dropped| dropped).count(), SHARE);
        assert_share(first.iter().zip(other).filter(|&(&first, other)| first && other).count(), SHARE * SHARE);
    }
}

#[test]
fn the_nearest_code_changes_exactly_halfway_between_values() {
    for book in [Codebook::signed(), Codebook::unsigned()] {
        for (pair, code) in book.values.windows(2).zip(0..=254) {
            let halfway = (pair[0] + pair[1]) / 2.0;
            let found = [pair[0], halfway, halfway.next_up(), pair[1]].map(|unit| book.nearest(unit));
            assert_eq!(found, [code, code, code + 1, code + 1]);
        }
        assert_eq!([-1.0, 2.0].map(|unit| book.nearest(unit)), [0, 255]);
    }
}
