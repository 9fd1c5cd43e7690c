//! Fits sequences to the length limit, as `data.overlong` and `data.concatenate` ask.

use luthier_spec::{Finding, JobSpec, Overlong};

use crate::ModelLimits;
use crate::dataset::Tokens;
use crate::report::invalid_row;

/// The code of a row that is refused for its length, which `invalid_rows: skip` does not cover.
pub const TOO_LONG: &str = "row_too_long";
pub const CUT_OFF: &str = "answer_cut_off";

/// The block length under `concatenate` when the spec gives none. A model's whole context would be needlessly slow.
const DEFAULT_BLOCK: usize = 2048;

pub struct Length {
    pub limit: usize,
    model: ModelLimits,
    overlong: Option<Overlong>,
    /// The length of the blocks that raw text is joined into, if it is.
    pub block: Option<usize>,
}

impl Length {
    pub fn new(spec: &JobSpec, model: ModelLimits) -> Result<Self, Finding> {
        let (asked, context) = (spec.hyperparameters.max_seq_len, model.context);
        let limit = asked.unwrap_or(context);
        if limit < 2 || (limit > context && !model.extrapolates) {
            let message = format!("max_seq_len is {limit}, and the model's context is {context} tokens");
            let remedy = format!("Remove max_seq_len, or set it between 2 and {context}.");
            return Err(Finding::error("invalid_max_seq_len", message, remedy).param("hyperparameters.max_seq_len"));
        }
        Ok(Self {
            limit,
            model,
            overlong: spec.data.overlong,
            block: spec.data.concatenate.then(|| asked.unwrap_or(context.min(DEFAULT_BLOCK))),
        })
    }

    /// What becomes of a row that passes the limit. `sides` are its one or two sequences, trimmed.
    pub fn fit(&self, mut sides: Vec<Tokens>, splits: bool, notes: &mut Vec<Finding>) -> Result<Vec<Tokens>, Finding> {
        let (len, limit) = (sides.iter().map(|side| side.ids.len()).max().unwrap_or(0), self.limit);
        let name = if limit == self.model.context { "the model's context" } else { "max_seq_len" };
        let cause = format!("The row has {len} tokens, and {name} is {limit}");
        let can_rise = limit < self.model.context || self.model.extrapolates;
        let keep_whole = if can_rise { "Raise max_seq_len or shorten such rows" } else { "Shorten such rows" };
        match self.overlong {
            None | Some(Overlong::Split) if splits => {
                let mut blocks = Blocks::new(limit);
                let full = blocks.push(0, &sides[0].ids);
                Ok(full.into_iter().chain(blocks.finish()).map(|(_, tokens)| tokens).collect())
            }
            Some(Overlong::Drop) => {
                notes.push(Finding::warning(
                    "rows_dropped",
                    format!("{cause}, so it is dropped"),
                    format!("{keep_whole}."),
                ));
                Ok(Vec::new())
            }
            Some(Overlong::Truncate) => {
                sides.iter_mut().for_each(|side| side.trim(limit));
                if sides.iter().any(|side| side.ids.is_empty()) {
                    let message = format!("{cause}: cut there, it has no token of its answer left");
                    return Err(invalid_row(CUT_OFF, message, keep_whole));
                }
                notes.push(Finding::warning(
                    "rows_truncated",
                    format!("{cause}, so it is cut"),
                    format!("{keep_whole}."),
                ));
                Ok(sides)
            }
            None | Some(Overlong::Reject | Overlong::Split) => {
                let remedy = format!("{keep_whole}, or set `data: {{overlong: drop}}` (or truncate).");
                Err(Finding::error(TOO_LONG, cause, remedy).param("hyperparameters.max_seq_len"))
            }
        }
    }
}

/// Cuts a stream of raw text into blocks, each with the row that it starts in.
///
/// Nothing predicts a block's first token, so each block starts with the last token of the one before.
/// Every token but the stream's first is then trained exactly once.
pub struct Blocks {
    len: usize,
    row: u64,
    open: Vec<u32>,
}

impl Blocks {
    pub fn new(len: usize) -> Self {
        Self { len, row: 0, open: Vec::new() }
    }

    /// Gives the blocks that are now full.
    pub fn push(&mut self, row: u64, ids: &[u32]) -> Vec<(u64, Tokens)> {
        let mut full = Vec::new();
        for &id in ids {
            if self.open.len() <= 1 {
                self.row = row;
            }
            self.open.push(id);
            if self.open.len() == self.len {
                full.extend(self.finish());
                self.open.push(id);
            }
        }
        full
    }

    pub fn finish(&mut self) -> Option<(u64, Tokens)> {
        let mut tokens = Tokens::all_trained(std::mem::take(&mut self.open));
        tokens.trim(self.len);
        (!tokens.ids.is_empty()).then_some((self.row, tokens))
    }
}
