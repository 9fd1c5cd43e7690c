//! A job's loss curve in at most 64 numbers, kept on its row so that a list reads no events.
//!
//! Each is the mean of a stretch of steps, or NaN if none of them has a loss. The SQL function `sparkline_of` builds
//! the same from the events.

use luthier_spec::Metrics;

const MAX_POINTS: u64 = 64;

fn stretch(last_step: u64) -> u64 {
    last_step.div_ceil(MAX_POINTS).next_power_of_two()
}

/// Adds `steps`, which are in order, to the points of the steps up to `last_step`.
pub(crate) fn extend(mut points: Vec<f32>, last_step: u64, steps: &[Metrics]) -> Vec<f32> {
    let mut length = stretch(last_step);
    for Metrics { step, train_loss, .. } in steps {
        while length < stretch(*step) {
            points = points.chunks(2).map(|pair| blend(pair[0], pair[pair.len() - 1], 2)).collect();
            length *= 2;
        }
        let (place, earlier) = (((step - 1) / length) as usize, (step - 1) % length);
        points.resize(place + 1, f32::NAN);
        points[place] = blend(points[place], *train_loss as f32, earlier + 1);
    }
    points
}

/// The mean of `count` numbers, from the last one and the mean of the others.
fn blend(mean: f32, last: f32, count: u64) -> f32 {
    match (mean.is_finite(), last.is_finite()) {
        (true, true) => mean + (last - mean) / count as f32,
        (false, true) => last,
        (_, false) => mean,
    }
}
