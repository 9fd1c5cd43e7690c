//! The layers that are checked.

use std::ops::Range;

use luthier_kernels::{DType, LinearShape, Lora, LoraPart, Precision, Storage};

use super::run;
use crate::Check;

#[derive(Clone)]
pub struct Case {
    inputs: usize,
    pub outputs: usize,
    rank: usize,
    /// The outputs of each adapted part.
    parts: Vec<Range<usize>>,
    pub bias: bool,
    pub dx: bool,
    /// The type in which the weights are given.
    pub stored: DType,
    quantized: Option<Storage>,
    /// With whether the operations are given keys.
    pub dropout: (f32, bool),
}

impl Case {
    fn frozen(inputs: usize, outputs: usize) -> Self {
        let (stored, dropout) = (DType::Bf16, (0.0, true));
        Self { inputs, outputs, rank: 0, parts: Vec::new(), bias: false, dx: true, stored, quantized: None, dropout }
    }

    fn adapted(inputs: usize, outputs: usize, rank: usize) -> Self {
        Self::fused(inputs, outputs, rank, &[(0, outputs)])
    }

    fn fused(inputs: usize, outputs: usize, rank: usize, parts: &[(usize, usize)]) -> Self {
        Self { rank, parts: parts.iter().map(|&(start, end)| start..end).collect(), ..Self::frozen(inputs, outputs) }
    }

    fn biased(self) -> Self {
        Self { bias: true, ..self }
    }

    fn in_nf4(self) -> Self {
        self.kept(Storage::Nf4)
    }

    fn kept(self, storage: Storage) -> Self {
        Self { quantized: Some(storage), ..self }
    }

    fn dropping(self, share: f32) -> Self {
        Self { dropout: (share, true), ..self }
    }

    /// Lays the adapter out after the `parameters` already taken, leaving some that belong to no layer.
    pub fn shape(&self, precision: Precision, parameters: &mut usize) -> LinearShape {
        let mut take = |count: usize| std::mem::replace(parameters, *parameters + count);
        let a_size = self.rank * self.inputs;
        let first_a = take(self.parts.len() * a_size + 8);
        let parts = self.parts.iter().enumerate().map(|(index, outputs)| LoraPart {
            outputs: outputs.clone(),
            a_offset: first_a + index * a_size,
            b_offset: take(outputs.len() * self.rank + 8),
        });
        let lora = (self.rank > 0).then(|| Lora {
            rank: self.rank,
            scale: 1.7,
            dropout: self.dropout.0,
            parts: parts.collect(),
        });
        let storage = self.quantized.filter(|_| precision != Precision::Fp8).unwrap_or(Storage::Dense(self.stored));
        LinearShape { inputs: self.inputs, outputs: self.outputs, storage, lora, is_head: false }
    }
}

/// `passes` holds each pass's number of tokens. Each has new parameters, and adds to the same gradients.
fn check(name: &str, passes: &'static [usize], layers: &[Case]) -> Check {
    let layers = layers.to_vec();
    Check::new(format!("linear/{name}"), move |rig| run(rig, passes, &layers))
}

pub fn checks() -> Vec<Check> {
    let qkv = Case::fused(80, 144, 16, &[(0, 80), (80, 112), (112, 144)]);
    vec![
        check("no adapter", &[37], &[Case::frozen(72, 40)]),
        check("no adapter, bias", &[19], &[Case::frozen(64, 96).biased()]),
        check("smallest", &[1], &[Case::adapted(8, 8, 1)]),
        check("one token", &[1], &[Case::adapted(136, 72, 16)]),
        check("rank 1", &[33], &[Case::adapted(40, 88, 1)]),
        check("rank 5, bias", &[67], &[Case::adapted(104, 56, 5).biased()]),
        check("rank 64", &[45], &[Case::adapted(96, 128, 64)]),
        check("rank 136", &[21], &[Case::fused(48, 80, 136, &[(0, 40), (40, 80)])]),
        check("largest rank", &[5], &[Case::fused(16, 32, Lora::MAX_RANK, &[(0, 16), (16, 24), (24, 32)])]),
        check("three parts", &[70], &[qkv.clone().biased()]),
        check("parts with a gap", &[29], &[Case::fused(56, 120, 5, &[(0, 56), (88, 120)])]),
        check("one part in the middle", &[29], &[Case::fused(56, 120, 8, &[(56, 88)])]),
        check("no input gradient", &[35], &[Case { dx: false, ..qkv.clone() }]),
        check("f16 weights", &[9], &[Case { stored: DType::F16, ..Case::adapted(72, 40, 4) }]),
        check("f32 weights", &[9], &[Case { stored: DType::F32, ..Case::adapted(72, 40, 4) }]),
        check("many tokens", &[531], &[Case::adapted(24, 40, 8)]),
        check("wide", &[13], &[Case::adapted(1096, 72, 16), Case::fused(40, 1104, 16, &[(0, 552), (552, 1104)])]),
        check("very many tokens", &[1200], &[Case::adapted(8, 16, 2)]),
        check(
            "deep",
            &[7],
            &[
                Case::fused(2120, 136, 4, &[(0, 64), (64, 136)]).biased(),
                Case::fused(72, 2120, 4, &[(0, 1064), (1064, 2120)]).biased(),
            ],
        ),
        check("nf4, smallest", &[1], &[Case::frozen(8, 8).in_nf4()]),
        check("nf4, several groups", &[9], &[Case::adapted(328, 168, 5).biased().in_nf4()]),
        check("nf4, layers and passes", &[37, 5], &[qkv.clone().in_nf4(), Case::frozen(128, 40).in_nf4(), qkv.clone()]),
        check(
            "quantized, one token",
            &[1],
            &[
                qkv.clone().biased().in_nf4(),
                Case::adapted(328, 168, 5).in_nf4(),
                Case::fused(264, 48, 136, &[(0, 16), (24, 48)]).kept(Storage::Nf4Plain),
                Case::adapted(1096, 24, 16).kept(Storage::Int8).dropping(0.1),
            ],
        ),
        check("nf4, plain scales", &[9], &[Case::adapted(200, 104, 5).kept(Storage::Nf4Plain)]),
        check("int8, smallest", &[1], &[Case::frozen(8, 8).kept(Storage::Int8)]),
        check("int8, three parts", &[13], &[qkv.clone().biased().kept(Storage::Int8)]),
        check("dropout, three parts", &[29], &[qkv.clone().biased().dropping(0.3)]),
        check("dropout, parts with a gap", &[9], &[Case::fused(56, 120, 5, &[(0, 56), (88, 120)]).dropping(0.5)]),
        check("dropout, rank 72", &[9], &[Case::fused(24, 32, 72, &[(0, 16), (16, 32)]).dropping(0.1)]),
        check("dropout, nf4", &[5], &[Case::adapted(72, 40, 8).in_nf4().dropping(0.1), Case::adapted(80, 8, 8)]),
        check("dropout, no input gradient", &[5], &[Case { dx: false, ..Case::adapted(72, 40, 8).dropping(0.1) }]),
        check("dropout, without keys", &[5], &[Case { dropout: (0.5, false), ..Case::adapted(72, 40, 8) }]),
        check("dropout, several bands", &[2060], &[Case::adapted(8, 8, 2).dropping(0.2)]),
        check("layers and passes", &[50, 7, 66], &[qkv, Case::frozen(24, 48), Case::adapted(112, 32, 3)]),
    ]
}

pub fn large() -> Vec<Check> {
    let qkv = Case::fused(4096, 6144, 16, &[(0, 4096), (4096, 5120), (5120, 6144)]);
    let gate_up = Case::fused(576, 3072, 64, &[(0, 1536), (1536, 3072)]);
    vec![
        check("nf4, large", &[600, 1], &[qkv.clone().in_nf4()]),
        check("int8, large", &[600, 1], &[qkv.clone().kept(Storage::Int8)]),
        check("dropout, large", &[2100], &[qkv.clone().dropping(0.1), Case::adapted(14336, 512, 64).dropping(0.1)]),
        check("large qkv", &[2000], &[qkv.biased()]),
        check("large down", &[1999], &[Case::adapted(14336, 4096, 8)]),
        check("large gate and up", &[2000, 333], &[gate_up]),
        // Long sums with few results, which a library may split into parts that leave a remainder.
        check("large, split tokens", &[1025, 2049, 4097], &[Case::adapted(256, 128, 64)]),
        check("large, split inputs", &[8, 60], &[Case::adapted(3072, 1024, 16), Case::adapted(8192, 512, 16)]),
    ]
}
