//! A dataset as preflight shows it.

use luthier_spec::preview::{DataSummary, LengthBucket, SampleRow, TextSpan};

use super::{Dataset, Sequence};
use crate::report::shorten;
use crate::{Encoder, TextStream};

const MAX_BUCKETS: u64 = 12;
const SAMPLES: usize = 3;

impl Dataset {
    pub fn summary(&self, encoder: &Encoder) -> DataSummary {
        let mut samples = self.samples(encoder, SAMPLES);
        samples.iter_mut().flat_map(|sample| &mut sample.spans).for_each(|span| span.text = shorten(&span.text));
        DataSummary {
            rows: self.facts.rows,
            sequences: self.entries().len() as u64,
            tokens: self.tokens(),
            trained_tokens: self.trained_tokens(),
            longest: self.longest() as u64,
            histogram: self.histogram(),
            samples,
        }
    }

    /// The first `count` items as the model reads them, whole.
    pub fn samples(&self, encoder: &Encoder, count: usize) -> Vec<SampleRow> {
        let sample = |(side, sequence): (Option<&str>, Sequence)| SampleRow {
            row: sequence.row,
            side: side.map(str::to_owned),
            spans: spans(encoder, sequence),
        };
        (0..count.min(self.len())).flat_map(|index| self.sides_of(index)).map(sample).collect()
    }

    /// Buckets of one round width, from the shortest sequence to the longest.
    fn histogram(&self) -> Vec<LengthBucket> {
        let lengths = || self.entries().iter().map(|entry| entry.len);
        let (shortest, longest) = (lengths().min().unwrap_or(1), lengths().max().unwrap_or(1));
        let bucket = |length: u64, width: u64| (length - 1) / width;
        let mut widths = (0..).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        let width = widths.find(|&width| bucket(longest, width) - bucket(shortest, width) < MAX_BUCKETS).unwrap_or(1);
        let first = bucket(shortest, width);
        let empty = |index| LengthBucket { from: index * width + 1, to: (index + 1) * width, sequences: 0 };
        let mut buckets: Vec<_> = (first..=bucket(longest, width)).map(empty).collect();
        lengths().for_each(|length| buckets[(bucket(length, width) - first) as usize].sequences += 1);
        buckets
    }
}

fn spans(encoder: &Encoder, sequence: Sequence) -> Vec<TextSpan> {
    let (mut decoder, mut ids) = (TextStream::default(), sequence.tokens.iter());
    let span = |run: &[bool]| {
        let text = |&id| decoder.push(encoder.chat(), id).unwrap_or_else(|_| char::REPLACEMENT_CHARACTER.into());
        TextSpan { text: ids.by_ref().take(run.len()).map(text).collect(), trained: run[0] }
    };
    sequence.trained.chunk_by(bool::eq).map(span).collect()
}
