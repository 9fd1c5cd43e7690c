//! Validation and sample answers. Both only read the adapter.

use luthier_spec::Sample;

use super::step::{Batch, count};
use super::{Run, Running};
use crate::Sink;
use crate::generate::{Decoding, Sampling};
use crate::scores::Tally;

impl Run<'_> {
    /// The figures of all validation rows, of which there may be none.
    pub(super) fn validate(&mut self, step: u64, sink: &mut dyn Sink) -> Running<Tally> {
        let (prepared, mut tally) = (self.prepared, Tally::default());
        for items in prepared.validation_items().chunks(prepared.job.spec.hyperparameters.batch_size) {
            let mut batch = Batch::new(prepared, items.to_vec(), prepared.packing(self.progress.plan.tokens_per_pass));
            let pairs = self.pairs(&mut batch, sink)?;
            self.within_memory(sink, |trainer, limit, stop| trainer.run(batch.fit(limit), None, stop))?;
            count(&mut tally, pairs.as_ref(), &self.trainer.scores(&batch.passes)?.rows);
        }
        if tally.loss.get().is_none_or(f64::is_finite) { Ok(tally) } else { Err(self.diverged(step)) }
    }

    /// The greedy answer to each of `evaluation.sample_prompts`.
    pub fn samples(&mut self, sink: &mut dyn Sink) -> Running<Vec<Sample>> {
        let prepared = self.prepared;
        let prompts = prepared.job.spec.evaluation.sample_prompts.iter().zip(&prepared.sample_prompts);
        prompts.map(|(prompt, ids)| Ok(Sample { prompt: prompt.clone(), answer: self.answer(ids, sink)? })).collect()
    }

    fn answer(&mut self, prompt: &[u32], sink: &mut dyn Sink) -> Running<String> {
        let prepared = self.prepared;
        let max_tokens = Some(prepared.job.spec.evaluation.sample_max_tokens);
        let (chat, sampling) = (prepared.encoder.chat(), Sampling { max_tokens, ..Sampling::default() });
        let mut decoding = Decoding::new(prompt.to_vec(), &sampling, prepared.demand().cache_tokens)?;
        loop {
            let (begins, tokens) = (decoding.begins(), decoding.input());
            let logits = self.within_memory(sink, |trainer, _, stop| trainer.extend(begins, tokens, stop))?;
            if logits.iter().any(|logit| !logit.is_finite()) {
                return Err(self.diverged(self.finished_steps() + 1));
            }
            if let Some(completion) = decoding.take(&logits, chat, &mut |_| true)? {
                // A model can write any byte, and Postgres stores no NUL.
                return Ok(completion.text.replace('\0', "\u{fffd}"));
            }
        }
    }
}
