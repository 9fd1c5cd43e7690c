//! Token ids to the residual stream.

use luthier_kernels::{DType, Embed, HostMatrix, LinearId, Matrix};

use super::{Run, Step};

/// Rows that are gathered on the host at a time.
const GATHERED_ROWS: usize = 1024;

pub(super) enum Embedding {
    Device(LinearId),
    /// `[vocabulary, width]`, rounded to the activations' type as a device would round it. It has no scale or positions.
    Host(DType, Vec<u8>),
}

impl Run<'_> {
    /// `to` is f32 `[T, width]`.
    pub(super) fn embed(&mut self, to: Matrix) -> Step {
        match &self.frozen.embedding {
            &Embedding::Device(table) => {
                let positions = self.frozen.positions.map(|table| self.past_cache(table));
                let (tokens, scale) = (self.inputs.tokens, self.model.embedding_scale);
                self.backend.embed(Embed { table, tokens, scale, positions, to })?;
            }
            Embedding::Host(dtype, bytes) => {
                let table = HostMatrix { dtype: *dtype, rows: self.model.vocabulary, cols: to.cols, bytes };
                let row = |&token: &u32| table.slice_rows(token as usize..token as usize + 1).to_f32();
                for (first, tokens) in (0..).step_by(GATHERED_ROWS).zip(self.pass.tokens.chunks(GATHERED_ROWS)) {
                    let values = Vec::from_iter(tokens.iter().map(row)).concat();
                    self.backend.write(to.slice_rows(first..first + tokens.len()), bytemuck::cast_slice(&values))?;
                }
            }
        }
        Ok(())
    }
}
