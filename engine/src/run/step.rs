//! One optimizer step, whatever it takes.

use std::time::Instant;

use luthier_data::Sequence;
use luthier_spec::{Finding, Metrics, Precision, Sample};

use super::{Interruption, Run, Running};
use crate::decoder::Dropout;
use crate::learning_rate::learning_rate;
use crate::loss_scale::LossScale;
use crate::pass::{self, Packing, Pass};
use crate::preference::Pairs;
use crate::scores::{Score, Tally};
use crate::trainer::{Backward, Update};
use crate::{Prepared, Sink};

/// Some items of the data, and their passes.
pub struct Batch<'a> {
    items: Vec<usize>,
    rows: Vec<Sequence<'a>>,
    packing: Packing<'a>,
    pub(super) passes: Vec<Pass>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(prepared: &'a Prepared, items: Vec<usize>, packing: Packing<'a>) -> Self {
        let rows = prepared.rows(&items);
        Self { passes: pass::pack(&rows, packing), items, rows, packing }
    }

    /// Packs again if the plan has shrunk.
    pub(super) fn fit(&mut self, limit: usize) -> &[Pass] {
        if limit < self.packing.limit {
            self.packing.limit = limit;
            self.passes = pass::pack(&self.rows, self.packing);
        }
        &self.passes
    }
}

pub struct Stepped {
    pub metrics: Metrics,
    /// Empty unless the step was evaluated.
    pub samples: Vec<Sample>,
}

impl<'a> Run<'a> {
    pub fn batch(&self, step: u64) -> Batch<'a> {
        // A plan may be larger for a validation row's sake, which must not change how training rounds.
        let (prepared, limit) = (self.prepared, self.progress.plan.tokens_per_pass.min(self.planner.training_pass));
        Batch::new(prepared, prepared.schedule.batch(step), prepared.training_packing(limit))
    }

    /// Trains on `batch`, and replaces it with the next step's. The adapter has changed only if the step is done, or
    /// ended during its evaluation.
    pub fn step(&mut self, step: u64, batch: &mut Batch<'a>, sink: &mut dyn Sink) -> Running<Stepped> {
        let started = Instant::now();
        let Prepared { job, schedule, .. } = self.prepared;
        let settings = &job.spec.hyperparameters;
        let learning_rate = learning_rate(settings, step, schedule.total_steps());
        let tokens = batch.rows.iter().map(|row| row.tokens.len() as u64).sum();
        let pairs = self.pairs(batch, sink)?;
        let dropout = (job.spec.lora.dropout > 0.0).then_some(Dropout { seed: job.spec.seed, step });

        let mut loss_scale = self.progress.loss_scale;
        let scores = loop {
            let scale = loss_scale.map_or(1.0, |scale| scale.value);
            self.within_memory(sink, |trainer, limit, stop| {
                let passes = batch.fit(limit);
                match &pairs {
                    Some(pairs) => trainer.run_weighted(passes, scale, |rows, row| pairs.weight(rows, row), stop),
                    None => trainer.run(passes, Some(Backward { loss_scale: scale, dropout }), stop),
                }?;
                Ok(trainer.update(Update { settings, step, learning_rate, loss_scale: scale })?)
            })?;
            // A GPU is still at work on this step.
            let next = self.batch(step + 1);
            let scores = self.trainer.scores(&batch.passes)?;
            if scores.grad_norm.is_finite() {
                *batch = next;
                break scores;
            }
            let lower = loss_scale.and_then(LossScale::after_overflow).filter(|_| scores.total().loss.is_finite());
            loss_scale = Some(lower.ok_or_else(|| self.diverged(step))?);
        };
        let tokens_per_second = tokens as f64 / started.elapsed().as_secs_f64();
        let mut trained = Tally::default();
        count(&mut trained, pairs.as_ref(), &scores.rows);

        let evaluates = self.prepared.evaluates(step);
        let (valid, samples) =
            if evaluates { (self.validate(step, sink)?, self.samples(sink)?) } else { <_>::default() };

        let progress = &mut self.progress;
        progress.loss_scale = loss_scale.map(LossScale::after_clean_step);
        valid.loss.get().into_iter().for_each(|loss| progress.best.record(step, loss));
        progress.metrics = Metrics {
            step,
            total_steps: schedule.total_steps(),
            epoch: schedule.epoch(step),
            train_loss: trained.loss.value(),
            train_mean_token_accuracy: trained.token_accuracy.value(),
            learning_rate,
            grad_norm: scores.grad_norm,
            tokens,
            tokens_per_second,
            memory_bytes: progress.metrics.memory_bytes,
            valid_loss: valid.loss.get(),
            valid_mean_token_accuracy: valid.token_accuracy.get(),
            valid_exact_match: valid.exact_match.get(),
            reward_chosen: trained.reward_chosen.get(),
            reward_rejected: trained.reward_rejected.get(),
            reward_margin: trained.reward_margin.get(),
            reward_accuracy: trained.reward_accuracy.get(),
            valid_reward_accuracy: valid.reward_accuracy.get(),
        };
        Ok(Stepped { metrics: progress.metrics.clone(), samples })
    }

    /// For DPO, the batch with its scores under the starting adapter, which are computed when it is first met.
    pub(super) fn pairs(&mut self, batch: &mut Batch, sink: &mut dyn Sink) -> Running<Option<Pairs>> {
        let Some(beta) = self.prepared.beta() else { return Ok(None) };
        if !self.reference.knows(&batch.items) {
            let start = self.prepared.start.as_ref().map(|start| start.parameters.as_slice());
            self.within_memory(sink, |trainer, limit, stop| trainer.run_under(start, batch.fit(limit), stop))?;
            self.reference.record(&batch.items, &self.trainer.scores(&batch.passes)?.rows);
        }
        Ok(Some(self.reference.of(&batch.items, beta)))
    }

    pub(super) fn diverged(&self, step: u64) -> Interruption {
        let remedy = match (self.progress.precision, step) {
            (Precision::F16, _) => "Set `precision: f32`, or lower hyperparameters.learning_rate.",
            (_, 1) => "The model's weights are likely damaged: download it again, or choose another.",
            _ => "Lower hyperparameters.learning_rate or lora.alpha. The last good step is checkpointed.",
        };
        let message = format!("the loss or its gradient is not finite at step {step}");
        Interruption::Diverged(Finding::error("non_finite_loss", message, remedy))
    }
}

pub(super) fn count(tally: &mut Tally, pairs: Option<&Pairs>, rows: &[Score]) {
    match pairs {
        Some(pairs) => pairs.add_to(tally, rows),
        None => rows.iter().for_each(|&row| tally.add_row(row)),
    }
}
