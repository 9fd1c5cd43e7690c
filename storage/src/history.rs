//! A job's metrics as files: a CSV and TensorBoard's events. Each is a header, and then one piece for each step.

mod tensorboard;

use luthier_spec::Metrics;

pub use tensorboard::{tensorboard_event, tensorboard_header};

/// A field of the metrics object.
pub struct Column {
    pub name: &'static str,
    read: fn(&Metrics) -> Option<f64>,
}

impl Column {
    /// `None` where the step did not measure it, or overflowed.
    pub fn value(&self, metrics: &Metrics) -> Option<f64> {
        (self.read)(metrics).filter(|value| value.is_finite())
    }
}

macro_rules! columns {
    ($($always:ident)*; $($sometimes:ident)*) => {
        &[
            $(Column { name: stringify!($always), read: |metrics| Some(metrics.$always as f64) },)*
            $(Column { name: stringify!($sometimes), read: |metrics| metrics.$sometimes },)*
        ]
    };
}

/// Every field but `step`.
pub const COLUMNS: &[Column] = columns!(
    train_loss train_mean_token_accuracy learning_rate grad_norm epoch total_steps
    tokens tokens_per_second memory_bytes;
    valid_loss valid_mean_token_accuracy valid_exact_match
    reward_chosen reward_rejected reward_margin reward_accuracy valid_reward_accuracy
);

pub fn csv_header() -> String {
    csv_line("step".into(), |column| column.name.into())
}

/// Only numbers and empty cells, so nothing needs quoting and no spreadsheet finds a formula.
pub fn csv_row(metrics: &Metrics) -> String {
    csv_line(metrics.step.to_string(), |column| column.value(metrics).map(|n| n.to_string()).unwrap_or_default())
}

fn csv_line(first: String, cell: impl Fn(&Column) -> String) -> String {
    COLUMNS.iter().fold(first, |line, column| line + "," + &cell(column)) + "\n"
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use utoipa::PartialSchema;

    use super::*;

    #[test]
    fn the_csv_has_every_field_of_the_metrics_object_and_leaves_out_what_is_not_a_number() {
        let (schema, header) = (serde_json::json!(Metrics::schema()), csv_header());
        let fields: BTreeSet<_> = schema["properties"].as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(header.trim_end().split(',').collect::<BTreeSet<_>>(), fields);

        let metrics =
            Metrics { step: 7, train_loss: 0.1, grad_norm: f64::NAN, valid_loss: Some(-2.5), ..Metrics::default() };
        assert_eq!(csv_row(&metrics), "7,0.1,0,0,,0,0,0,0,0,-2.5,,,,,,,\n");
    }
}
