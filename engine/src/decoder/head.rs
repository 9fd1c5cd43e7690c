//! The final norm's output to losses, and back.

use std::ops::Range;

use luthier_kernels::{CrossEntropy, Linear, LinearBackward, Matrix, Targets};

use super::{Gradient, Halt, Run, Step, chunks};

impl Run<'_> {
    /// Scores the predictors, a chunk of logits at a time. With a gradient, each chunk goes straight back through the
    /// head, and `d_normed` ends up holding the gradient of the final norm's output. If the pass was `scored` just
    /// before and took one chunk, its logits are still there.
    pub(super) fn head(&mut self, scores: Matrix, gradient: Option<Gradient>, scored: bool) -> Step {
        let (space, predictors) = (self.workspace, self.inputs.predictors.rows);
        for rows in chunks(predictors, space.logits.rows) {
            self.poll()?;
            let is_there = scored && rows.len() == predictors;
            let logits = if is_there { space.logits.first_rows(predictors) } else { self.logits(rows.clone())? };
            let dy = space.d_logits.first_rows(rows.len());
            let Targets { starts, tokens } = self.inputs.targets;
            self.backend.cross_entropy(CrossEntropy {
                logits,
                targets: Targets { starts: starts.slice_rows(rows.start..rows.end + 1), tokens },
                weight: gradient.map_or(0.0, |gradient| gradient.weight),
                target_weights: self.inputs.target_weights,
                scores,
                d_logits: gradient.map(|_| dy),
            })?;
            if let Some(Gradient { into: gradients, .. }) = gradient {
                let (x, dx) = (space.final_norm.y.slice_rows(rows.clone()), Some(space.d_normed.slice_rows(rows)));
                let layer = self.frozen.head;
                self.backend.linear_backward(LinearBackward { layer, x, dy, dx, gradients, dropout_keys: None })?;
            }
        }
        Ok(())
    }

    /// Of these predictors.
    pub(super) fn logits(&mut self, rows: Range<usize>) -> Result<Matrix, Halt> {
        let (y, x) = (self.workspace.logits.first_rows(rows.len()), self.workspace.final_norm.y.slice_rows(rows));
        self.backend.linear(Linear { layer: self.frozen.head, x, y, dropout_keys: None })?;
        Ok(y)
    }
}
