//! Trying a model: OpenAI's models and chat completions.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::Finding;

const MAX_STOPS: usize = 4;
const SUPPORTED: [&str; 11] = [
    "model",
    "messages",
    "tools",
    "max_completion_tokens",
    "max_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "stream",
    "stream_options",
];
/// These label a request, and change no answer at OpenAI either.
const LABELS: [&str; 4] = ["user", "safety_identifier", "prompt_cache_key", "metadata"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Model {
    pub id: String,
    /// Always `model`.
    pub object: String,
    pub created: i64,
    /// The id of the project.
    pub owned_by: String,
    /// The job that made this model, or the newest that trained on it.
    pub fine_tuning_job_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ChatRequest {
    /// A job's `fine_tuned_model`, a checkpoint's `fine_tuned_model_checkpoint` or id, or a job's `model`. A job's id
    /// followed by `:base` is that job's model as the job loads it, with no adapter.
    pub model: String,
    #[schema(value_type = Vec<Object>, min_items = 1)]
    pub messages: Vec<Map<String, Value>>,
    /// Shown to the model by its template. A call comes back as the text that the model wrote.
    #[schema(value_type = Option<Vec<Object>>)]
    pub tools: Option<Vec<Map<String, Value>>>,
    #[schema(minimum = 1)]
    pub max_completion_tokens: Option<u32>,
    /// The older name of `max_completion_tokens`.
    #[schema(minimum = 1)]
    pub max_tokens: Option<u32>,
    /// 1 by default. 0 always takes the likeliest token.
    #[schema(minimum = 0, maximum = 2)]
    pub temperature: Option<f64>,
    #[schema(minimum = 0, maximum = 1)]
    pub top_p: Option<f64>,
    pub seed: Option<i64>,
    pub stop: Option<Stop>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct StreamOptions {
    /// Adds a last chunk, with `usage` and no choices.
    pub include_usage: Option<bool>,
}

impl ChatRequest {
    /// Refuses by name any parameter that would change the answer and is not implemented.
    pub fn parse(body: Map<String, Value>) -> Result<Self, Finding> {
        if let Some((name, _)) = body.iter().find(|(name, value)| !is_accepted(name, value)) {
            let remedy = format!("Leave it out, or serve an export for it. Supported: {}.", SUPPORTED.join(", "));
            let message = format!("The parameter `{name}` is not supported");
            return Err(Finding::error("unsupported_parameter", message, remedy).param(name));
        }
        let request: Self = serde_path_to_error::deserialize(Value::Object(body)).map_err(|error| {
            let finding = Finding::error("invalid_request", error.to_string(), "See the route in /openapi.json.");
            if error.path().iter().len() == 0 { finding } else { finding.param(error.path().to_string()) }
        })?;
        let within = |value: Option<f64>, most| value.is_none_or(|value| (0.0..=most).contains(&value));
        let stops = request.stops();
        let rules = [
            ("messages", !request.messages.is_empty(), "at least one message"),
            ("max_completion_tokens", request.max_completion_tokens != Some(0), "1 or more"),
            ("max_tokens", request.max_tokens != Some(0), "1 or more"),
            ("temperature", within(request.temperature, 2.0), "a number from 0 to 2"),
            ("top_p", within(request.top_p, 1.0), "a number from 0 to 1"),
            ("stop", stops.len() <= MAX_STOPS && !stops.iter().any(String::is_empty), "up to 4 texts, none empty"),
        ];
        match rules.into_iter().find(|(_, holds, _)| !holds) {
            Some((name, _, range)) => {
                let message = format!("`{name}` is out of range");
                Err(Finding::error("invalid_value", message, format!("Give {range}.")).param(name))
            }
            None => Ok(request),
        }
    }

    pub fn stops(&self) -> &[String] {
        match &self.stop {
            None => &[],
            Some(Stop::One(text)) => std::slice::from_ref(text),
            Some(Stop::Many(texts)) => texts,
        }
    }
}

/// Clients often send a parameter with the value that turns it off.
fn is_accepted(name: &str, value: &Value) -> bool {
    match name {
        _ if value.is_null() || SUPPORTED.contains(&name) || LABELS.contains(&name) => true,
        "n" => *value == 1,
        "frequency_penalty" | "presence_penalty" | "top_logprobs" => *value == 0.0,
        "logprobs" | "store" => *value == false,
        "parallel_tool_calls" => *value == true,
        "tool_choice" | "service_tier" => *value == "auto",
        "logit_bias" => *value == json!({}),
        "modalities" => *value == json!(["text"]),
        "response_format" => *value == json!({"type": "text"}),
        _ => false,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ChatCompletion {
    pub id: String,
    /// Always `chat.completion`.
    pub object: String,
    pub created: i64,
    pub model: String,
    /// Always one.
    pub choices: Vec<Choice>,
    pub usage: Usage,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Choice {
    pub index: u32,
    pub message: ChatMessage,
    pub finish_reason: FinishReason,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ChatMessage {
    /// Always `assistant`.
    pub role: String,
    pub content: String,
}

/// One event of a stream, which ends with `[DONE]`, or with an error's body.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ChatChunk {
    pub id: String,
    /// Always `chat.completion.chunk`.
    pub object: String,
    pub created: i64,
    pub model: String,
    pub choices: Vec<ChunkChoice>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ChunkChoice {
    pub index: u32,
    pub delta: Delta,
    pub finish_reason: Option<FinishReason>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Delta {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// The model ended its turn, or wrote one of the `stop` texts.
    Stop,
    /// The answer reached its limit, or the end of the context.
    Length,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    pub total_tokens: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(fields: Value) -> Result<ChatRequest, Finding> {
        let mut body = json!({"model": "m", "messages": [{"role": "user", "content": "Hi"}]});
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        ChatRequest::parse(serde_json::from_value(body).unwrap())
    }

    #[test]
    fn a_parameter_that_is_not_implemented_is_refused_by_name_unless_it_is_off() {
        let off = json!({"n": 1, "presence_penalty": 0, "logprobs": false, "audio": null, "user": "u", "stop": "x"});
        assert_eq!(parse(off).unwrap().stops(), ["x"]);
        for (name, value, code) in [
            ("n", json!(2), "unsupported_parameter"),
            ("store", json!(true), "unsupported_parameter"),
            ("response_format", json!({"type": "json_object"}), "unsupported_parameter"),
            ("temprature", json!(0), "unsupported_parameter"),
            ("temperature", json!(2.5), "invalid_value"),
            ("stop", json!([""]), "invalid_value"),
            ("messages", json!([]), "invalid_value"),
            ("max_tokens", json!(-1), "invalid_request"),
        ] {
            let finding = parse(json!({name: value})).unwrap_err();
            assert_eq!((finding.param.as_deref(), &*finding.code), (Some(name), code));
        }
    }
}
