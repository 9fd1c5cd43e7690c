//! Tokens to the final norm. Each block's output is added to the residual stream by the norm that follows it.

use std::ops::Range;

use luthier_kernels::{Linear, Matrix, Norm, RowMove};

use super::frozen::FrozenNorm;
use super::workspace::SavedNorm;
use super::{Run, Step, chunks};
use crate::model::Projection;

/// What a norm adds to the residual stream first.
#[derive(Clone, Copy)]
enum Adding {
    Nothing,
    Attention,
    /// The MLP's output, and in a parallel block attention's too.
    Layer,
}

impl Run<'_> {
    pub(super) fn forward(&mut self, backward_follows: bool) -> Step {
        let (space, frozen) = (self.workspace, self.frozen);
        let residual = space.residual.first_rows(self.tokens());
        self.embed(residual)?;
        for layer in 0..self.model.layers() {
            self.poll()?;
            self.attention_norm(layer, if layer > 0 { Adding::Layer } else { Adding::Nothing })?;
            if backward_follows && let Some(input) = space.layer_input(layer, self.tokens()) {
                self.backend.copy(residual, input)?;
            }
            self.up_to_mlp(layer)?;
            for rows in chunks(self.tail_rows(layer), space.mlp_rows()) {
                self.mlp(layer, rows)?;
            }
        }
        let rows = self.inputs.predictors.rows;
        self.norm(space.tail_residual, Adding::Layer, frozen.final_norm, space.final_norm.first_rows(rows))
    }

    /// Fills a layer's saved activations again from its stored input, with the same bits, but for the MLP's.
    pub(super) fn recompute(&mut self, layer: usize, input: Matrix) -> Step {
        self.backend.copy(input, self.workspace.residual.first_rows(input.rows))?;
        self.attention_norm(layer, Adding::Nothing)?;
        self.up_to_mlp(layer)
    }

    fn attention_norm(&mut self, layer: usize, adding: Adding) -> Step {
        let saved = self.saved(layer).attention_norm;
        self.norm(self.workspace.residual, adding, self.frozen.layers[layer].attention_norm, saved)
    }

    fn up_to_mlp(&mut self, layer: usize) -> Step {
        let (space, frozen) = (self.workspace, &self.frozen.layers[layer]);
        let (saved, attended, rows) = (self.saved(layer), self.attended(layer), self.tail_rows(layer));
        self.linear(layer, Projection::Qkv, saved.attention_norm.y, saved.qkv, self.inputs.keys)?;
        if let Some(rope) = self.rope(layer, saved.qkv) {
            self.backend.rope(rope)?;
        }
        let attention = self.attention(layer);
        match self.cache {
            Some(cache) => cache.attend(self.backend, layer, attention)?,
            None => self.backend.attention(attention)?,
        }

        let mut residual = space.residual.first_rows(self.tokens());
        if self.is_last(layer) {
            let tail = space.tail_residual.first_rows(rows);
            self.backend.move_rows(RowMove::Gather, self.inputs.predictors, saved.attended, attended)?;
            self.backend.move_rows(RowMove::Gather, self.inputs.predictors, residual, tail)?;
            residual = tail;
        }
        let delta = space.parallel_delta.unwrap_or(space.delta).first_rows(rows);
        self.linear(layer, Projection::Out, attended, saved.raw_output.unwrap_or(delta), self.tail_keys(layer))?;
        if let Some(norm) = self.output_norm(frozen.attention_output_norm, saved.raw_output, delta) {
            self.backend.output_norm(norm)?;
        }
        // A parallel block takes its one norm again, since each product needs an input with a margin of its own.
        let adding = if self.model.is_parallel() { Adding::Nothing } else { Adding::Attention };
        self.norm(residual, adding, frozen.mlp_norm, saved.mlp_norm)
    }

    /// For one chunk of the tail's rows, whose activations replace those of the chunk before.
    pub(super) fn mlp(&mut self, layer: usize, rows: Range<usize>) -> Step {
        let (x, saved) = (self.saved(layer).mlp_norm.y, self.workspace.saved_mlp(layer, rows.len()));
        let keys = self.tail_keys(layer).map(|keys| keys.slice_rows(rows.clone()));
        let delta = self.workspace.delta.slice_rows(rows.clone());
        self.linear(layer, Projection::GateUp, x.slice_rows(rows), saved.gate_up, keys)?;
        self.backend.activation(self.activation(saved, saved.hidden))?;
        self.linear(layer, Projection::Down, saved.hidden, saved.raw_output.unwrap_or(delta), keys)?;
        let norm = self.output_norm(self.frozen.layers[layer].mlp_output_norm, saved.raw_output, delta);
        Ok(norm.map_or(Ok(()), |norm| self.backend.output_norm(norm))?)
    }

    fn linear(&mut self, layer: usize, projection: Projection, x: Matrix, y: Matrix, keys: Option<Matrix>) -> Step {
        let layer = self.frozen.layers[layer].linears[projection];
        Ok(self.backend.linear(Linear { layer, x, y, dropout_keys: keys })?)
    }

    /// Of as many rows of `residual` as `saved` has.
    fn norm(&mut self, residual: Matrix, adding: Adding, frozen: FrozenNorm, saved: SavedNorm) -> Step {
        let (SavedNorm { unit, inverse_rms, y }, space) = (saved, self.workspace);
        let [delta, second_delta] = match adding {
            Adding::Nothing => [None, None],
            Adding::Attention => [Some(space.delta), None],
            Adding::Layer => [Some(space.delta), space.parallel_delta],
        }
        .map(|delta| delta.map(|delta| delta.first_rows(y.rows)));
        let kind = self.norm_kind();
        Ok(self.backend.norm(Norm {
            kind,
            residual: residual.first_rows(y.rows),
            delta,
            second_delta,
            weight: frozen.weight,
            bias: frozen.bias,
            epsilon: self.model.norm_epsilon,
            unit,
            inverse_rms,
            y,
        })?)
    }
}
