//! TensorBoard's event files: TFRecord frames around `Event` messages. TensorBoard reads any file whose name holds
//! `tfevents`.

use luthier_spec::Metrics;
use prost::Message;

use super::COLUMNS;

/// The fields of `tensorflow.Event` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a zero is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

pub fn tensorboard_header(unix_seconds: f64) -> Vec<u8> {
    frame(&Event { wall_time: unix_seconds, file_version: Some("brain.Event:2".into()), ..Event::default() })
}

/// Tags are grouped as Hugging Face's Trainer groups its own: `train/loss`, `eval/loss`, `train/learning_rate`.
pub fn tensorboard_event(metrics: &Metrics, unix_seconds: f64) -> Vec<u8> {
    let scalars = COLUMNS.iter().filter_map(|column| {
        let simple_value = Some(column.value(metrics)? as f32);
        let tag = match column.name.strip_prefix("valid_") {
            Some(name) => format!("eval/{name}"),
            None => format!("train/{}", column.name.trim_start_matches("train_")),
        };
        Some(Scalar { tag, simple_value })
    });
    let summary = Some(Summary { value: scalars.collect() });
    frame(&Event { wall_time: unix_seconds, step: metrics.step as i64, file_version: None, summary })
}

fn frame(event: &Event) -> Vec<u8> {
    let message = event.encode_to_vec();
    let length = (message.len() as u64).to_le_bytes();
    [&length[..], &masked_crc(&length), &message, &masked_crc(&message)].concat()
}

fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
