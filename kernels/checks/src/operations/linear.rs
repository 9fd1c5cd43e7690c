//! Frozen layers with adapters, forward and backward.

use std::ops::Range;

use luthier_kernels::{
    Blocks, DType, HostMatrix, Int8Matrix, Linear, LinearBackward, LinearId, LinearShape, LinearWeights, Lora,
    LoraPart, Mask, Matrix, Nf4Matrix, Nf4Scales, Precision, Storage,
};

use crate::estimate::{Estimate, Format, dot, sum};
use crate::rig::{Layout, Rig};
use crate::table::Table;
use crate::{Check, Outcome};

#[derive(Clone)]
struct Case {
    inputs: usize,
    outputs: usize,
    rank: usize,
    /// The outputs of each adapted part.
    parts: Vec<Range<usize>>,
    bias: bool,
    dx: bool,
    /// The type in which the weights are given.
    stored: DType,
    quantized: Option<Storage>,
    /// With whether the operations are given keys.
    dropout: (f32, bool),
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
    fn shape(&self, precision: Precision, parameters: &mut usize) -> LinearShape {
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
        check("nf4, large", &[600], &[qkv.clone().in_nf4()]),
        check("int8, large", &[600], &[qkv.clone().kept(Storage::Int8)]),
        check("dropout, large", &[2100], &[qkv.clone().dropping(0.1), Case::adapted(14336, 512, 64).dropping(0.1)]),
        check("large qkv", &[2000], &[qkv.biased()]),
        check("large down", &[1999], &[Case::adapted(14336, 4096, 8)]),
        check("large gate and up", &[2000, 333], &[gate_up]),
        // Long sums with few results, which a library may split into parts that leave a remainder.
        check("large, split tokens", &[1025, 2049, 4097], &[Case::adapted(256, 128, 64)]),
        check("large, split inputs", &[8, 60], &[Case::adapted(3072, 1024, 16), Case::adapted(8192, 512, 16)]),
    ]
}

/// Loads random weights as blocks of uneven height at odd addresses, as a model file may hold them.
pub fn load(rig: &mut Rig, shape: &LinearShape, stored: DType, bias: Option<&[f32]>) -> Outcome<(LinearId, Table)> {
    let (rows, cols) = (shape.outputs, shape.inputs);
    let file = [&[0], &*rig.noise(rows, cols, (cols as f32).powf(-0.5)).encode(stored)].concat();
    let whole = HostMatrix { dtype: stored, rows, cols, bytes: &file[1..] };
    let cut = rows / 24 * 8;
    let blocks = if cut == 0 { vec![whole] } else { vec![whole.slice_rows(0..cut), whole.slice_rows(cut..rows)] };
    let quantize = |&block: &HostMatrix| {
        let double = Nf4Matrix::quantize(block);
        let scales = (0..Nf4Matrix::lengths(block.rows * cols)[1]).map(|block| double.scale(block)).collect();
        if shape.storage == Storage::Nf4 { double } else { Nf4Matrix { scales: Nf4Scales::Plain(scales), ..double } }
    };
    let in_nf4 = matches!(shape.storage, Storage::Nf4 | Storage::Nf4Plain);
    let nf4: Vec<_> = blocks.iter().filter(|_| in_nf4).map(quantize).collect();
    let values = match shape.storage {
        Storage::Dense(_) => whole.to_f32(),
        Storage::Int8 => Int8Matrix::quantize(whole).dequantize(0..rows),
        Storage::Nf4 | Storage::Nf4Plain => nf4.iter().flat_map(|block| block.dequantize(0..block.rows)).collect(),
    };
    let blocks = if shape.storage == Storage::Nf4Plain { Blocks::Nf4(&nf4) } else { Blocks::Float(&blocks) };
    Ok((rig.backend.load_linear(shape, LinearWeights { blocks, bias })?, Table { rows, cols, values }))
}

fn run(rig: &mut Rig, passes: &[usize], cases: &[Case]) -> Outcome {
    let mut count = 8;
    let layers = cases.iter().map(|case| Layer::load(rig, case, &mut count)).collect::<Outcome<Vec<_>>>()?;
    rig.reserve(passes.iter().copied().fold(0, usize::max))?;
    let parameters = rig.output("parameters", Layout::dense(DType::F32, 1, count))?;
    let (gradients, _) = rig.noisy("gradients", Layout::dense(DType::F32, 1, count), 1.0)?;
    for &tokens in passes {
        let values = rig.noise(1, count, 0.12);
        rig.write(parameters, &values.encode(DType::F32))?;
        rig.run(&[], |backend| backend.set_adapter(parameters))?;
        // Every forward comes before any backward, so nothing can wait in the back end's scratch memory.
        let inputs = layers.iter().map(|layer| layer.forward(rig, tokens, &values[0])).collect::<Outcome<Vec<_>>>()?;
        for (layer, saved) in layers.iter().zip(inputs) {
            layer.backward(rig, saved, gradients)?;
        }
    }
    Ok(())
}

struct Layer {
    id: LinearId,
    shape: LinearShape,
    margin: usize,
    /// `[N, K]`
    weights: Table,
    bias: Option<Vec<f32>>,
    dx: bool,
    keyed: bool,
}

/// One part of an adapter in one pass. Each factor and each product of rank width may be rounded to `act`.
struct Adapter {
    part: LoraPart,
    scale: f32,
    /// `[R, K]`
    a: Table<Estimate>,
    /// `scale * B^T`, `[R, outputs]`
    scaled_b: Table<Estimate>,
    /// Dropout's factors, `[T, K]`, if it is on.
    mask: Option<Table>,
    /// `x` under the mask.
    input: Table<Estimate>,
    /// `A input^T`, `[R, T]`
    hidden: Table<Estimate>,
}

/// What backward needs of forward.
struct Saved {
    x: Matrix,
    dropout_keys: Option<Matrix>,
    adapters: Vec<Adapter>,
}

/// The format in which a frozen product takes its operands.
fn frozen_format(rig: &Rig) -> Format {
    if rig.backend.precision() == Precision::Fp8 { Format::E4M3 } else { Format::of(rig.act) }
}

impl Layer {
    fn load(rig: &mut Rig, case: &Case, parameters: &mut usize) -> Outcome<Self> {
        let shape = case.shape(rig.backend.precision(), parameters);
        let bias = case.bias.then(|| rig.noise(1, case.outputs, 1.0).values);
        let (id, weights) = load(rig, &shape, case.stored, bias.as_deref())?;
        Ok(Self {
            id,
            margin: rig.backend.sizes().margin(&shape),
            shape,
            weights,
            bias,
            dx: case.dx,
            keyed: case.dropout.1,
        })
    }

    fn adapters(&self, parameters: &[f32], x: &Table, keys: &[u32], act: Format) -> Vec<Adapter> {
        let Some(lora) = &self.shape.lora else { return Vec::new() };
        let (rank, scale, dropping) = (lora.rank, lora.scale, self.keyed && lora.dropout > 0.0);
        let parameter = |index: usize| Estimate::exact(parameters[index]);
        let adapter = |part: &LoraPart| {
            let a = Table::from_fn(rank, x.cols, |r, k| parameter(part.a_offset + r * x.cols + k).rounded(act));
            let scaled_b = |r, n| (parameter(part.b_offset + n * rank + r) * scale).rounded(act);
            let mask =
                dropping.then(|| Table::from_fn(x.rows, x.cols, |t, k| Mask::new(lora, part).factor(keys[t], k)));
            let input = Table::from_fn(x.rows, x.cols, |t, k| match &mask {
                Some(mask) => (x.at(t, k) * mask[t][k]).rounded(act),
                None => x.at(t, k),
            });
            let hidden = Table::from_fn(rank, x.rows, |r, t| sum(x.cols, |k| a[r][k] * input[t][k]).rounded(act));
            Adapter {
                part: part.clone(),
                scale,
                a,
                scaled_b: Table::from_fn(rank, part.outputs.len(), scaled_b),
                mask,
                input,
                hidden,
            }
        };
        lora.parts.iter().map(adapter).collect()
    }

    fn forward(&self, rig: &mut Rig, tokens: usize, parameters: &[f32]) -> Outcome<Saved> {
        let (LinearShape { inputs, outputs, .. }, act, frozen) = (&self.shape, Format::of(rig.act), frozen_format(rig));
        let (x, x_values) = rig.noisy("x", Layout::strided(rig.act, tokens, *inputs).with_margin(self.margin), 1.0)?;
        let y = rig.output("y", Layout::strided(rig.act, tokens, *outputs))?;
        let keys: Vec<_> = (0..tokens).map(|token| Mask::token_key(3407, 1, token / 4, token as u32 % 4)).collect();
        let dropout_keys = self.keyed.then_some(rig.indices("dropout_keys", &keys)?);
        rig.run(&[y, self.margin_of(x)], |backend| backend.linear(Linear { layer: self.id, x, y, dropout_keys }))?;

        let adapters = self.adapters(parameters, &x_values, &keys, act);
        rig.expect_sample(y, |t, n| {
            let mut y = sum(*inputs, |k| x_values.at(t, k).rounded(frozen) * self.weights.at(n, k).rounded(frozen));
            if let Some(bias) = &self.bias {
                y = y + Estimate::exact(bias[n]).rounded(act);
            }
            for Adapter { part, scaled_b, hidden, .. } in adapters.iter().filter(|it| it.part.outputs.contains(&n)) {
                y = y + sum(hidden.rows, |r| hidden[r][t] * scaled_b[r][n - part.outputs.start]);
            }
            y
        })?;
        Ok(Saved { x, dropout_keys, adapters })
    }

    fn backward(&self, rig: &mut Rig, Saved { x, dropout_keys, adapters }: Saved, gradients: Matrix) -> Outcome {
        let (LinearShape { inputs, outputs, .. }, act, frozen) = (&self.shape, Format::of(rig.act), frozen_format(rig));
        let (tokens, before) = (x.rows, rig.values(gradients));
        let dy_layout = Layout::strided(rig.act, tokens, *outputs).with_margin(self.margin);
        let (dy, dy_values) = rig.noisy("dy", dy_layout, 1.0)?;
        let dx = self.dx.then(|| rig.output("dx", Layout::strided(rig.act, tokens, *inputs))).transpose()?;
        let windows: Vec<_> = adapters.iter().map(|adapter| adapter.windows(gradients)).collect();
        let written: Vec<_> = windows.iter().flatten().copied().chain(dx).chain([self.margin_of(dy)]).collect();
        let op = LinearBackward { layer: self.id, x, dy, dx, gradients, dropout_keys };
        rig.run(&written, |backend| backend.linear_backward(op))?;

        let mut d_hiddens = Vec::new();
        for (Adapter { part, scale, scaled_b, input, hidden, .. }, [d_a, d_b]) in adapters.iter().zip(windows) {
            let (rank, dy) = (hidden.rows, |t: usize| &dy_values[t][part.outputs.clone()]);
            let d_hidden = Table::from_fn(rank, tokens, |r, t| dot(&scaled_b[r], dy(t)).rounded(act));
            rig.expect_sample(d_a, |r, k| {
                sum(tokens, |t| d_hidden[r][t] * input[t][k]) + before[0][part.a_offset + r * inputs + k]
            })?;
            rig.expect_sample(d_b, |n, r| {
                sum(tokens, |t| hidden[r][t] * dy(t)[n]) * *scale + before[0][part.b_offset + n * rank + r]
            })?;
            d_hiddens.push(d_hidden);
        }
        let Some(dx) = dx else { return Ok(()) };
        let transposed = self.weights.transposed();
        rig.expect_sample(dx, |t, k| {
            let mut dx = sum(*outputs, |n| dy_values.at(t, n).rounded(frozen) * transposed.at(k, n).rounded(frozen));
            for (Adapter { a, mask, .. }, d_hidden) in adapters.iter().zip(&d_hiddens) {
                let share = sum(a.rows, |r| d_hidden[r][t] * a[r][k]);
                // Under a mask, both may pass through memory.
                dx = mask.as_ref().map_or(dx + share, |mask| dx.rounded(act) + share.rounded(act) * mask[t][k]);
            }
            dx
        })
    }

    fn margin_of(&self, matrix: Matrix) -> Matrix {
        matrix.with_margin(self.margin).slice_cols(matrix.cols..matrix.cols + self.margin)
    }
}

impl Adapter {
    /// Where A and B lie in a flat vector.
    fn windows(&self, flat: Matrix) -> [Matrix; 2] {
        let window =
            |start: usize, rows, cols| Matrix { rows, cols, stride: cols, ..flat.slice_cols(start..flat.cols) };
        let Self { part, a, .. } = self;
        [window(part.a_offset, a.rows, a.cols), window(part.b_offset, part.outputs.len(), a.rows)]
    }
}
