//! The ranges of the settings, and which go together.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::{Finding, JobSpec, MethodType, Precision, Quantization, TrainOn};

const MAX_STEPS: u64 = 1_000_000_000;
const MAX_SAMPLE_PROMPTS: usize = 32;

impl JobSpec {
    /// Checks all that can be checked without the model or the data.
    pub fn validate(&self) -> Result<(), Finding> {
        self.check_text()?;
        self.check_ranges()?;
        self.check_evaluation()?;
        self.check_combinations()
    }

    fn check_text(&self) -> Result<(), Finding> {
        let sources = [
            ("model", Some(&self.model)),
            ("training_file", Some(&self.training_file)),
            ("validation_file", self.validation_file.as_ref()),
            ("init_adapter", self.init_adapter.as_ref()),
            ("resume_from", self.resume_from.as_ref()),
        ];
        for (param, source) in sources {
            source.map_or(Ok(()), |source| text(param, source, 1..=4096))?;
        }
        self.suffix.as_ref().map_or(Ok(()), |suffix| text("suffix", suffix, 1..=64))?;
        for (index, (key, value)) in self.metadata.iter().flatten().enumerate() {
            if index == 16 {
                return Err(invalid("metadata", "has more than 16 pairs", "Keep 16 at most."));
            }
            text("metadata", key, 1..=64)?;
            text(&format!("metadata.{key}"), value, 0..=512)?;
        }
        Ok(())
    }

    fn check_ranges(&self) -> Result<(), Finding> {
        let Self { hyperparameters, lora, checkpoint, .. } = self;
        within("priority", self.priority, -1000..=1000)?;
        within("hyperparameters.n_epochs", hyperparameters.n_epochs, 1..=100_000)?;
        within("hyperparameters.max_steps", hyperparameters.max_steps, 1..=MAX_STEPS)?;
        within("hyperparameters.batch_size", hyperparameters.batch_size, 1..=65_536)?;
        within("hyperparameters.learning_rate", hyperparameters.learning_rate, 0.0..=1.0)?;
        within("hyperparameters.warmup_steps", hyperparameters.warmup_steps, 0..=MAX_STEPS)?;
        within("hyperparameters.warmup_ratio", hyperparameters.warmup_ratio, 0.0..=1.0)?;
        within("hyperparameters.weight_decay", hyperparameters.weight_decay, 0.0..=100.0)?;
        within("hyperparameters.max_grad_norm", hyperparameters.max_grad_norm, 0.0..=1e12)?;
        within("hyperparameters.max_seq_len", hyperparameters.max_seq_len, 2..=1 << 24)?;
        within("hyperparameters.beta", hyperparameters.beta, 0.0001..=100.0)?;
        within("lora.r", lora.r, 1..=512)?;
        within("lora.alpha", lora.alpha, 0.001..=65_536.0)?;
        within("lora.dropout", lora.dropout, 0.0..=0.99)?;
        within("checkpoint.every_steps", checkpoint.every_steps, 1..=MAX_STEPS)?;
        within("checkpoint.keep", checkpoint.keep, 1..=10_000)
    }

    fn check_evaluation(&self) -> Result<(), Finding> {
        let evaluation = &self.evaluation;
        within("evaluation.every_steps", evaluation.every_steps, 1..=MAX_STEPS)?;
        within("evaluation.sample_max_tokens", evaluation.sample_max_tokens, 1..=4096)?;
        within("evaluation.early_stopping_patience", evaluation.early_stopping_patience, 1..=10_000)?;
        if evaluation.sample_prompts.len() > MAX_SAMPLE_PROMPTS {
            let cause = format!("has {} prompts", evaluation.sample_prompts.len());
            return Err(invalid("evaluation.sample_prompts", cause, format!("Keep {MAX_SAMPLE_PROMPTS} at most.")));
        }
        for prompt in &evaluation.sample_prompts {
            text("evaluation.sample_prompts", prompt, 1..=32_768)?;
        }
        let without_rows = |param| {
            let remedy = "Give a `validation_file` or an `evaluation.holdout`.";
            Err(invalid(param, "is set, but there are no validation rows", remedy))
        };
        match (evaluation.holdout, &self.validation_file) {
            (Some(holdout), _) if !(holdout > 0.0 && holdout < 1.0) => {
                let remedy = "Use a fraction above 0 and below 1, such as 0.1.";
                Err(invalid("evaluation.holdout", format!("is {holdout}"), remedy))
            }
            (Some(_), Some(_)) => {
                let message = "`evaluation.holdout` and `validation_file` both give validation rows";
                Err(conflict("evaluation.holdout", message, "Keep only one of the two."))
            }
            (None, None) if evaluation.early_stopping_patience.is_some() => {
                without_rows("evaluation.early_stopping_patience")
            }
            (None, None) if evaluation.every_steps.is_some() && evaluation.sample_prompts.is_empty() => {
                without_rows("evaluation.every_steps")
            }
            _ => Ok(()),
        }
    }

    fn check_combinations(&self) -> Result<(), Finding> {
        if self.precision == Precision::Fp8 && self.quantization != Quantization::None {
            let value = format!("fp8 with quantization {}", self.quantization);
            return Err(unsupported("precision", value, "Remove one of the two."));
        }
        let foreign = match self.method.kind {
            MethodType::Supervised if self.hyperparameters.beta.is_some() => "hyperparameters.beta",
            MethodType::Dpo if self.data.train_on == TrainOn::All => "data.train_on",
            MethodType::Dpo if self.data.concatenate => "data.concatenate",
            _ => return Ok(()),
        };
        Err(not_for_method(foreign, self.method.kind))
    }
}

pub(crate) fn not_for_method(param: &str, method: MethodType) -> Finding {
    let message = format!("`{param}` is set, but has no meaning for the method `{method}`");
    conflict(param, message, "Leave it out, or change `method.type`.")
}

pub(crate) fn conflict(param: &str, message: impl Into<String>, remedy: &str) -> Finding {
    Finding::error("conflicting_fields", message, remedy).param(param)
}

pub(crate) fn unsupported(param: &str, value: impl Display, remedy: &str) -> Finding {
    Finding::error("unsupported_setting", format!("This version does not support {value} for `{param}`"), remedy)
        .param(param)
}

fn invalid(param: &str, cause: impl Display, remedy: impl Into<String>) -> Finding {
    Finding::error("invalid_value", format!("`{param}` {cause}"), remedy).param(param)
}

/// NaN is in no range.
fn within<T: PartialOrd + Display>(
    param: &str,
    value: impl Into<Option<T>>,
    range: RangeInclusive<T>,
) -> Result<(), Finding> {
    match value.into() {
        Some(value) if !range.contains(&value) => {
            let remedy = format!("Use a value from {} to {}.", range.start(), range.end());
            Err(invalid(param, format!("is {value}"), remedy))
        }
        _ => Ok(()),
    }
}

fn text(param: &str, text: &str, lengths: RangeInclusive<usize>) -> Result<(), Finding> {
    let length = text.chars().count();
    if !lengths.contains(&length) {
        let remedy = format!("Use {} to {} characters.", lengths.start(), lengths.end());
        return Err(invalid(param, format!("has a text of {length} characters"), remedy));
    }
    if text.contains('\0') {
        return Err(invalid(param, "holds a NUL character", "Remove it."));
    }
    Ok(())
}
