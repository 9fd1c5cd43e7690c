//! Finds a chat template whose tokens the model has never learned, as when a base model is given the template of its
//! instruction-tuned sibling. LoRA leaves the embeddings frozen, so such a model cannot learn to end its answers.
//!
//! A token that pre-training never met keeps a row of about zero, or one that it shares with all such tokens. Light
//! tuning moves a row only a little way from there, so the model has the last word: the job is refused only if the
//! model also never expects the token that ends an answer.

use luthier_data::Sequence;
use luthier_kernels::HostMatrix;
use luthier_spec::{ChatTemplate, Finding, Severity};

use super::{Run, Running};
use crate::Sink;
use crate::model::TensorSource;
use crate::pass::{self, Packing};
use crate::tensors::Tensor;

/// Of the median row's length. `<|im_end|>` lies at 0.015 and 0.06 from its neighbours in the SmolLM2 135M and 360M
/// base models, at 0.13 and 0.14 in their tuned versions; ordinary tokens lie at 0.5 or more.
const NEAR: f32 = 0.1;
const PROBED_ROWS: usize = 8;
const ROWS_FOR_MEDIAN: usize = 256;
/// Nearly every row is already too far away in its first features.
const FIRST_FEATURES: usize = 32;

impl Run<'_> {
    pub(super) fn check_template_tokens(&mut self, weights: &dyn TensorSource, sink: &mut dyn Sink) -> Running<()> {
        let prepared = self.prepared;
        let tokens = prepared.encoder.template_tokens(&prepared.training);
        let is_template = |token: u32| tokens.iter().any(|&(id, _)| id == token);
        // Each row up to the token that ends its last answer.
        let ending =
            |row: Sequence<'_>| (1..row.tokens.len()).rfind(|&at| row.trained[at] && is_template(row.tokens[at]));
        let rows: Vec<&[u32]> = (0..prepared.training.len().min(PROBED_ROWS))
            .flat_map(|item| prepared.training.item(item))
            .filter_map(|row| Some(&row.tokens[..=ending(row)?]))
            .take(prepared.demand().step_tokens)
            .collect();
        if rows.is_empty() {
            return Ok(());
        }

        let model = &prepared.model;
        // The files of a model that ties the two hold only one.
        let [embedding, head] = [model.embedding_name(), model.head_name()].map(|module| {
            let name = model.stored_name(&format!("{module}.weight"), |name| weights.contains(name));
            weights.contains(&name).then(|| weights.read(&name, &[model.vocabulary, model.width])).transpose()
        });
        let (embedding, head) = (embedding?, head?);
        let is_suspect = |token: u32| {
            // A token that only opens rows tells nothing apart, whatever its embedding.
            let only_opens = rows[0][0] == token && !rows[0][1..].contains(&token);
            let ends = rows.iter().any(|row| row.last() == Some(&token));
            let fails = |table: &Option<Tensor>| table.iter().any(|table| looks_untrained(table.matrix(), token));
            (!only_opens && fails(&embedding)) || (ends && fails(&head))
        };
        let suspects: Vec<&str> = tokens.iter().filter(|&&(id, _)| is_suspect(id)).map(|(_, text)| &**text).collect();
        if suspects.is_empty() || self.expects_an_ending(&rows, sink)? {
            return Ok(());
        }

        let message = format!(
            "the chat template uses {}, which this model has never learned: it is likely a base model. LoRA does not \
             train embeddings, so the tuned model would not end its answers",
            suspects.join(" and ")
        );
        let remedy = "Set `data: {chat_template: plain}`, which uses ordinary words, or choose the model's \
                      instruction-tuned version.";
        let finding = Finding::error("untrained_template_tokens", message, remedy).param("data.chat_template");
        if prepared.job.spec.data.chat_template == ChatTemplate::Source("plain".into()) {
            // No template needs less of a model.
            let remedy = "Give a stop string when you generate, or choose another model.".into();
            return Ok(sink.notice(&Finding { severity: Severity::Warning, remedy, ..finding })?);
        }
        Err(finding.into())
    }

    /// Whether the model gives any row's last token half the loss of a blind guess, or less.
    fn expects_an_ending(&mut self, rows: &[&[u32]], sink: &mut dyn Sink) -> Running<bool> {
        let prepared = self.prepared;
        let masks: Vec<Vec<bool>> =
            rows.iter().map(|row| (1..=row.len()).map(|at| at == row.len()).collect()).collect();
        let rows: Vec<_> =
            rows.iter().zip(&masks).map(|(tokens, trained)| Sequence { row: 0, tokens, trained }).collect();
        let scores = self.within_memory(sink, |trainer, limit, stop| {
            let passes = pass::pack(&rows, Packing { together: 1, ..prepared.packing(limit) });
            trainer.run(&passes, None, stop)?;
            Ok(trainer.scores(&passes)?)
        })?;
        Ok(scores.rows.iter().any(|row| row.loss <= (prepared.model.vocabulary as f64).ln() / 2.0))
    }
}

/// Whether a token's row lies near zero or near another row.
fn looks_untrained(table: HostMatrix, token: u32) -> bool {
    let row = |index: usize, cols: usize| {
        let bytes = &table.slice_rows(index..index + 1).bytes[..cols * table.dtype.size()];
        HostMatrix { rows: 1, cols, bytes, ..table }.to_f32()
    };
    let square = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>();
    let sampled = (0..table.rows).step_by(table.rows.div_ceil(ROWS_FOR_MEDIAN));
    let mut squares: Vec<f32> = sampled.map(|index| square(&row(index, table.cols))).collect();
    squares.sort_by(f32::total_cmp);
    let near = NEAR * NEAR * squares[squares.len() / 2];

    let own = row(token as usize, table.cols);
    let is_near = |other, cols| row(other, cols).iter().zip(&own).map(|(a, b)| (a - b) * (a - b)).sum::<f32>() <= near;
    let mut others = (0..table.rows).filter(|&other| other != token as usize);
    square(&own) <= near
        || others.any(|other| is_near(other, FIRST_FEATURES.min(table.cols)) && is_near(other, table.cols))
}
