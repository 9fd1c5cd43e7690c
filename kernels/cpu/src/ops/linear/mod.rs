//! Frozen linear layers with their adapters.

mod adapter;
mod dropout;
mod gradients;
mod int8;
mod nf4;
mod sweep;
mod weights;

use luthier_kernels::{
    Blocks, DType, Embed, Linear, LinearBackward, LinearShape, LinearWeights, Matrix, Result, Storage,
};

use self::adapter::Adapter;
pub use self::adapter::margin;
use self::dropout::Dropout;
use self::sweep::Sweep;
use self::weights::{Direction, Format, Weights};
use super::{Context, total_bytes};
use crate::grid::GridMut;
use crate::memory::{Arena, Scratch};
use crate::simd::math::add_into;
use crate::simd::{Element, Simd, Word, vectors};

pub struct Layer {
    pub shape: LinearShape,
    weights: Weights,
    bias: Option<Vec<f32>>,
    adapter: Option<Adapter>,
}

/// If the weights come in the type that the shape expects.
pub fn expected_bytes(shape: &LinearShape, activation: DType) -> usize {
    let source = if let Storage::Dense(dtype) = shape.storage { Some(dtype) } else { None };
    layer_bytes(shape, Format::new(shape.storage, activation, source.into_iter()), activation)
}

fn layer_bytes(shape: &LinearShape, format: Format, activation: DType) -> usize {
    let adapter =
        shape.lora.as_ref().map(|lora| Adapter::bytes(shape.inputs, lora, size_of::<Word>() / activation.size()));
    Weights::bytes(shape, format) + adapter.unwrap_or(0)
}

pub fn scratch_bytes(tokens: usize, shape: &LinearShape, activation: DType) -> usize {
    let words = |depth: usize| (depth * activation.size()).div_ceil(size_of::<Word>());
    // A product that writes f32 keeps its partial sums in its output.
    let partial_sums =
        |depth, cols| if activation == DType::F32 { 0 } else { sweep::scratch_bytes(tokens, words(depth), cols) };
    let forward = if shape.is_head { 0 } else { partial_sums(shape.inputs, shape.outputs) };
    let gradients = shape.lora.as_ref().map_or(0, |lora| gradients::scratch_bytes(words(tokens), lora));
    forward.max(partial_sums(shape.outputs, shape.inputs)).max(gradients)
}

/// # Safety
/// The layer is not used after `arena` is dropped.
pub unsafe fn load<V: Simd, E: Element>(
    cx: &Context,
    arena: &mut Arena,
    shape: &LinearShape,
    source: LinearWeights,
) -> Result<Layer> {
    assert!(source.bias.is_none_or(|bias| bias.len() == shape.outputs));
    let floats = if let Blocks::Float(blocks) = source.blocks { blocks } else { &[] };
    let format = Format::new(shape.storage, E::DTYPE, floats.iter().map(|block| block.dtype));
    // SAFETY: the caller's promise.
    let mut memory = unsafe { arena.take(layer_bytes(shape, format, E::DTYPE))? };
    let weights = Weights::load::<V>(&cx.pool, &mut memory, shape, format, source.blocks);
    let adapter = shape.lora.as_ref().map(|lora| Adapter::new(&mut memory, shape.inputs, lora, E::PER_WORD));
    Ok(Layer { shape: shape.clone(), weights, bias: source.bias.map(Vec::from), adapter })
}

pub fn set_adapter<V: Simd, E: Element>(cx: &Context, layers: &mut [Layer], parameters: Matrix) {
    let values = cx.buffers.input::<f32>(parameters, [1, parameters.cols]).row(0);
    let adapters: Vec<_> =
        layers.iter_mut().filter_map(|layer| layer.adapter.as_mut().map(std::sync::Mutex::new)).collect();
    cx.timed("set_adapter", 0, values.len() * (size_of::<f32>() + 2 * size_of::<E>()), || {
        cx.pool.run::<V>(
            adapters.len(),
            #[inline(always)]
            |items, _| {
                for item in items {
                    adapters[item].lock().expect("each is locked once").set::<V, E>(values);
                }
            },
        )
    });
}

pub fn embed<V: Simd>(cx: &Context, table: &Layer, op: Embed, positions: &[u32]) {
    let (tokens, width) = (op.to.rows, table.shape.inputs);
    let token = cx.buffers.indices(op.tokens, tokens);
    let learned = op.positions.map(|learned| cx.buffers.input::<f32>(learned, [learned.rows, width]));
    let rows = cx.buffers.output::<f32>(op.to, [tokens, width]);
    cx.timed("embed", 0, 2 * op.to.bytes(), || {
        cx.pool.for_rows::<V>(
            tokens,
            width,
            #[inline(always)]
            |row| {
                assert!(token(row) < table.shape.outputs, "token {} is past the embedding", token(row));
                // SAFETY: each row comes once.
                let to = unsafe { rows.claim_row(row) };
                table.weights.copy_row(token(row), to);
                for at in vectors::<V>(width) {
                    (V::load(&to[at..]) * V::splat(op.scale)).store(&mut to[at..]);
                }
                if let Some(learned) = learned {
                    add_into::<V, f32>(learned.row(positions[row] as usize), to);
                }
            },
        )
    });
}

impl Layer {
    /// The spare columns beside `matrix`, and their shape.
    fn margin_of(&self, matrix: Matrix) -> (Matrix, [usize; 2]) {
        let margin = margin(&self.shape);
        (matrix.with_margin(margin).slice_cols(matrix.cols..matrix.cols + margin), [matrix.rows, margin])
    }

    fn dropout<'a>(&'a self, cx: &'a Context, keys: Option<Matrix>, tokens: usize) -> Option<Dropout<'a>> {
        let lora = self.shape.lora.as_ref().filter(|lora| lora.dropout > 0.0)?;
        Some(Dropout { lora, keys: cx.buffers.words(keys?, tokens) })
    }

    /// Multiply-adds a token: of the adapter's `A`s, and of its `B`s.
    fn adapter_work(&self) -> (usize, usize) {
        let Some(lora) = &self.shape.lora else { return (0, 0) };
        let outputs: usize = lora.parts.iter().map(|part| part.outputs.len()).sum();
        (lora.rank * lora.parts.len() * self.shape.inputs, lora.rank * outputs)
    }
}

pub fn forward<V: Simd, E: Element>(cx: &Context, scratch: Scratch, layer: &Layer, op: Linear) {
    let shape = [op.x.rows, layer.shape.outputs];
    if layer.shape.is_head {
        forward_into::<V, E, f32>(cx, scratch, layer, op, cx.buffers.output(op.y, shape));
    } else {
        forward_into::<V, E, E>(cx, scratch, layer, op, cx.buffers.output(op.y, shape));
    }
}

fn forward_into<V: Simd, E: Element, O: Element>(
    cx: &Context,
    scratch: Scratch,
    layer: &Layer,
    op: Linear,
    y: GridMut<O>,
) {
    let (tokens, LinearShape { inputs, outputs, is_head, .. }) = (op.x.rows, &layer.shape);
    let (x, (a_work, b_work)) = (cx.buffers.input::<E>(op.x, [tokens, *inputs]), layer.adapter_work());
    let adapter = layer.adapter.as_ref().map(|adapter| {
        let (u, shape) = layer.margin_of(op.x);
        cx.timed("lora_down", 2 * tokens * a_work, total_bytes([op.x, u]), || {
            match layer.dropout(cx, op.dropout_keys, tokens) {
                Some(dropout) => adapter.project_dropped::<V, E>(&cx.pool, dropout, x, cx.buffers.output(u, shape)),
                None => adapter.project::<V, E>(&cx.pool, x, cx.buffers.output(u, shape)),
            }
        });
        (adapter, cx.buffers.input::<E>(u, shape))
    });

    let sweep = Sweep { weights: &layer.weights, direction: Direction::Forward, left: x, bias: layer.bias.as_deref() };
    let (flops, bytes) =
        (2 * tokens * (inputs * outputs + b_work), layer.weights.stored_bytes() + total_bytes([op.x, op.y]));
    cx.timed(if *is_head { "head" } else { "linear" }, flops, bytes, || {
        sweep.run::<V, O, _>(&cx.pool, scratch, y, |rows, strip| {
            adapter.into_iter().flat_map(move |(adapter, u)| adapter.forward_terms(u.slice_rows(rows.clone()), strip))
        });
    });
}

pub fn backward<V: Simd, E: Element>(cx: &Context, scratch: Scratch, layer: &Layer, op: LinearBackward) {
    let (tokens, LinearShape { inputs, outputs, is_head, .. }) = (op.dy.rows, &layer.shape);
    // A vocabulary of odd size ends in half a word, whose other half is the zero that the loss left there.
    let depth = outputs.next_multiple_of(E::PER_WORD);
    let dy = cx.buffers.input::<E>(op.dy.with_margin(depth - outputs), [tokens, depth]);
    let ((a_work, b_work), dropout) = (layer.adapter_work(), layer.dropout(cx, op.dropout_keys, tokens));
    let adapter = layer.adapter.as_ref().map(|adapter| {
        let ((u, _), (du, shape)) = (layer.margin_of(op.x), layer.margin_of(op.dy));
        cx.timed("lora_down_backward", 2 * tokens * b_work, total_bytes([op.dy, du]), || {
            adapter.project_back::<V, E>(&cx.pool, dy, cx.buffers.output(du, shape));
        });
        let (x, [u, du]) =
            (cx.buffers.input(op.x, [tokens, *inputs]), [u, du].map(|matrix| cx.buffers.input(matrix, shape)));
        let bytes = total_bytes([op.x, op.dy]) + 2 * (a_work + b_work) * size_of::<f32>();
        cx.timed("lora_gradients", 2 * tokens * (a_work + b_work), bytes, || {
            gradients::accumulate::<V, E>(
                cx,
                Scratch(scratch.0),
                adapter,
                gradients::Operands { x, u, dy, du, dropout },
                op.gradients,
            );
        });
        (adapter, du)
    });

    let Some(dx) = op.dx else { return };
    let sweep = Sweep { weights: &layer.weights, direction: Direction::Backward, left: dy, bias: None };
    let (flops, bytes) =
        (2 * tokens * (inputs * outputs + a_work), layer.weights.stored_bytes() + total_bytes([op.dy, dx]));
    cx.timed(if *is_head { "head_backward" } else { "linear_backward" }, flops, bytes, || {
        sweep.run::<V, E, _>(&cx.pool, scratch, cx.buffers.output(dx, [tokens, *inputs]), |rows, strip| {
            let folded = adapter.filter(|_| dropout.is_none());
            folded.map(|(adapter, du)| adapter.backward_term(du.slice_rows(rows), strip)).into_iter()
        });
    });
    if let Some(((adapter, du), dropout)) = adapter.zip(dropout) {
        cx.timed("lora_dropout_backward", 2 * tokens * a_work, 2 * dx.bytes(), || {
            adapter.add_dropped::<V, E>(&cx.pool, dropout, du, cx.buffers.output(dx, [tokens, *inputs]));
        });
    }
}
