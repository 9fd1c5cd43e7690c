use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// What one optimizer step measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Metrics {
    /// From 1.
    pub step: u64,
    pub total_steps: u64,
    pub epoch: f64,
    /// The sum over the step's trained tokens divided by their number. For DPO, the mean over its pairs.
    #[serde(deserialize_with = "null_as_nan")]
    #[schema(value_type = Option<f64>, required)]
    pub train_loss: f64,
    pub train_mean_token_accuracy: f64,
    pub learning_rate: f64,
    /// Before clipping.
    #[serde(deserialize_with = "null_as_nan")]
    #[schema(value_type = Option<f64>, required)]
    pub grad_norm: f64,
    /// The tokens of the step's rows, whether or not a common prefix was computed only once.
    pub tokens: u64,
    pub tokens_per_second: f64,
    pub memory_bytes: u64,
    /// Only on evaluated steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub valid_loss: Option<f64>,
    /// The share of trained validation tokens that were the model's first choice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub valid_mean_token_accuracy: Option<f64>,
    /// The share of validation rows in which every trained token was, so that greedy decoding gives the answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub valid_exact_match: Option<f64>,
    /// DPO: `beta` times the log-probability that the chosen answers have gained on the reference, a mean over pairs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reward_chosen: Option<f64>,
    /// The same for the rejected answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reward_rejected: Option<f64>,
    /// `reward_chosen - reward_rejected`
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reward_margin: Option<f64>,
    /// The share of pairs whose chosen answer has the higher reward.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reward_accuracy: Option<f64>,
    /// The same over the validation pairs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub valid_reward_accuracy: Option<f64>,
}

/// The model's greedy answer to one of `evaluation.sample_prompts`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Sample {
    pub prompt: String,
    pub answer: String,
}

/// JSON writes a non-finite number as null, and a step that overflowed must still be readable.
fn null_as_nan<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::NAN))
}
