//! Frozen layers with adapters, forward and backward.

mod cases;

use luthier_kernels::{
    Blocks, DType, HostMatrix, Int8Matrix, Linear, LinearBackward, LinearId, LinearShape, LinearWeights, LoraPart,
    Mask, Matrix, Nf4Matrix, Nf4Scales, Precision, Storage,
};

use self::cases::Case;
pub use self::cases::{checks, large};
use crate::Outcome;
use crate::estimate::{Estimate, Format, dot, sum};
use crate::rig::{Layout, Rig};
use crate::table::Table;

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
