//! The adapter's gradients. `d_residual` flows down in f32; each norm leaves a rounded copy in `d_delta`, which is the
//! gradient of the block below it.

use std::ops::Range;

use luthier_kernels::{AttentionGradients, LinearBackward, Matrix, NormBackward, RowMove};

use super::frozen::FrozenNorm;
use super::workspace::SavedNorm;
use super::{Run, Step, chunks};
use crate::model::Projection;

impl Run<'_> {
    pub(super) fn backward(&mut self, gradients: Matrix) -> Step {
        let (space, rows) = (self.workspace, self.inputs.predictors.rows);
        let d_tail = space.d_tail_residual.first_rows(rows);
        self.backend.zero(d_tail)?;
        self.norm_backward(self.frozen.final_norm, space.final_norm.first_rows(rows), d_tail)?;
        for layer in (0..self.model.layers()).rev() {
            self.poll()?;
            let input = space.layer_input(layer, self.tokens());
            if let Some(input) = input {
                self.recompute(layer, input)?;
            }
            let tail_rows = self.tail_rows(layer);
            for rows in chunks(tail_rows, space.mlp_rows()) {
                if input.is_some() || rows.len() < tail_rows {
                    self.mlp(layer, rows.clone())?;
                }
                self.mlp_backward(layer, rows, gradients)?;
            }
            if self.trains_below(layer, Projection::GateUp) {
                self.attention_backward(layer, gradients)?;
            }
        }
        Ok(())
    }

    /// Whether anything needs the gradient of this projection's input.
    fn trains_below(&self, layer: usize, projection: Projection) -> bool {
        layer > 0 || self.frozen.lowest_adapted.is_some_and(|lowest| lowest < projection)
    }

    /// From `d_delta` to `d_normed`, for the chunk whose activations are saved.
    fn mlp_backward(&mut self, layer: usize, rows: Range<usize>, gradients: Matrix) -> Step {
        let (space, saved) = (self.workspace, self.workspace.saved_mlp(layer, rows.len()));
        let chunk = |matrix: Matrix| matrix.slice_rows(rows.clone());
        let (d_delta, d_hidden) = (chunk(space.d_delta), space.d_hidden.first_rows(rows.len()));
        let keys = self.tail_keys(layer).map(chunk);
        if let Some(norm) = self.output_norm(self.frozen.layers[layer].mlp_output_norm, saved.raw_output, d_delta) {
            self.backend.output_norm_backward(norm)?;
        }
        self.linear_backward(layer, Projection::Down, [saved.hidden, d_delta, d_hidden], keys, gradients)?;
        if !self.trains_below(layer, Projection::Down) {
            return Ok(());
        }
        self.backend.activation_backward(self.activation(saved, d_hidden))?;
        let operands = [chunk(self.saved(layer).mlp_norm.y), saved.gate_up, chunk(space.d_normed)];
        self.linear_backward(layer, Projection::GateUp, operands, keys, gradients)
    }

    /// From the gradient of the MLP's input, in `d_normed`, to that of the layer's.
    fn attention_backward(&mut self, layer: usize, gradients: Matrix) -> Step {
        let (space, frozen, saved) = (self.workspace, &self.frozen.layers[layer], self.saved(layer));
        let (tokens, rows, is_last) = (self.tokens(), self.tail_rows(layer), self.is_last(layer));
        let (d_residual, d_delta) = (space.d_residual.first_rows(tokens), space.d_delta.first_rows(rows));
        let d_tail = if is_last { space.d_tail_residual.first_rows(rows) } else { d_residual };
        let (d_out, d_qkv) = (space.d_attended.first_rows(tokens), space.d_qkv.first_rows(tokens));
        // `d_qkv` is free until attention's backward writes it.
        let d_attended = if is_last { d_qkv.first_rows(rows).slice_cols(0..d_out.cols) } else { d_out };

        // In a parallel block, attention's output has the same gradient as the MLP's.
        if !self.model.is_parallel() {
            self.norm_backward(frozen.mlp_norm, saved.mlp_norm, d_tail)?;
        }
        if let Some(norm) = self.output_norm(frozen.attention_output_norm, saved.raw_output, d_delta) {
            self.backend.output_norm_backward(norm)?;
        }
        let operands = [self.attended(layer), d_delta, d_attended];
        self.linear_backward(layer, Projection::Out, operands, self.tail_keys(layer), gradients)?;
        if !self.trains_below(layer, Projection::Out) {
            return Ok(());
        }
        if self.model.is_parallel() {
            self.norm_backward(frozen.mlp_norm, saved.mlp_norm, d_tail)?;
        }

        if is_last {
            self.backend.move_rows(RowMove::Scatter, self.inputs.predictors, d_attended, d_out)?;
            self.backend.move_rows(RowMove::Scatter, self.inputs.predictors, d_tail, d_residual)?;
        }
        let scratch = space.attention_scratch.first_rows(tokens);
        self.backend.attention_backward(self.attention(layer), AttentionGradients { d_out, d_qkv, scratch })?;
        if let Some(rope) = self.rope(layer, d_qkv) {
            self.backend.rope_backward(rope)?;
        }
        let operands = [saved.attention_norm.y, d_qkv, space.d_normed.first_rows(tokens)];
        self.linear_backward(layer, Projection::Qkv, operands, self.inputs.keys, gradients)?;
        if !self.trains_below(layer, Projection::Qkv) {
            return Ok(());
        }
        self.norm_backward(frozen.attention_norm, saved.attention_norm, d_residual)
    }

    fn linear_backward(
        &mut self,
        layer: usize,
        projection: Projection,
        [x, dy, dx]: [Matrix; 3],
        dropout_keys: Option<Matrix>,
        gradients: Matrix,
    ) -> Step {
        let dx = self.trains_below(layer, projection).then_some(dx);
        let layer = self.frozen.layers[layer].linears[projection];
        Ok(self.backend.linear_backward(LinearBackward { layer, x, dy, dx, gradients, dropout_keys })?)
    }

    fn norm_backward(&mut self, frozen: FrozenNorm, saved: SavedNorm, d_residual: Matrix) -> Step {
        let (SavedNorm { unit, inverse_rms, .. }, kind, weight) = (saved, self.norm_kind(), frozen.weight);
        let dy = self.workspace.d_normed.first_rows(unit.rows);
        let d_delta = self.workspace.d_delta.first_rows(unit.rows);
        Ok(self.backend.norm_backward(NormBackward { kind, dy, weight, unit, inverse_rms, d_residual, d_delta })?)
    }
}
