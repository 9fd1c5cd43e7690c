//! Rotary position embeddings and their scalings.

use std::f32::consts::TAU;

use luthier_spec::Finding;
use serde_json::{Value, json};

use super::Architecture;
use super::config::{Config, invalid, unsupported};

const YARN_SETTINGS: [&str; 6] = ["attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"];

/// How the frequencies were scaled, for an export that names the rule and holds no frequencies.
#[derive(Clone, Debug, PartialEq)]
pub enum Scaling {
    None,
    Linear(f32),
    Llama3,
    /// With a stated factor, and every other setting at its default.
    PlainYarn {
        factor: f32,
        trained: usize,
    },
    /// By its name in the config.
    Other(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// The base of the frequencies, before any scaling.
    pub theta: f32,
    pub scaling: Scaling,
    /// Radians per position, for each pair of features.
    pub frequencies: Vec<f32>,
    /// Multiplies cosines and sines.
    gain: f32,
    /// longrope: rows of more than this many tokens turn at these frequencies instead, from their first token.
    long_rows: Option<(usize, Vec<f32>)>,
}

impl Rotary {
    /// Nothing turns.
    pub const NONE: Self =
        Self { theta: 0.0, scaling: Scaling::None, frequencies: Vec::new(), gain: 1.0, long_rows: None };

    pub(super) fn describe(config: &Config, model: &Architecture) -> Result<Self, Finding> {
        let Architecture { head_size, context, .. } = *model;
        // transformers 5 keeps everything in `rope_parameters`, by type of layer where they differ; earlier versions,
        // at the top and in `rope_scaling`.
        let by_type = config.section("rope_parameters")?.optional("full_attention")?;
        let parameters = by_type.or(config.optional("rope_parameters")?).unwrap_or(json!({}));
        let rope = config.section("rope_scaling")?.with_defaults(parameters);
        let either = |name| Ok::<_, Finding>(rope.optional::<f32>(name)?.or(config.optional(name)?));
        let theta = either("rope_theta")?.unwrap_or(10_000.0);
        let fraction = either("partial_rotary_factor")?.unwrap_or(1.0);
        let is_phi3 = model.kind == "phi3";
        if fraction != 1.0 && !((is_phi3 || model.kind == "phi") && 0.0 < fraction && fraction < 1.0) {
            return Err(unsupported(format!("a partial_rotary_factor of {fraction}"), "1"));
        }
        let features = (head_size as f32 * fraction) as usize;
        if features == 0 || !features.is_multiple_of(8) {
            return Err(unsupported(format!("a rotary dimension of {features}"), "a multiple of 8"));
        }
        // In f32 and in transformers' order of operations: an error here grows with the position.
        let periods: Vec<f32> = (0..features / 2).map(|pair| theta.powf(2.0 * pair as f32 / features as f32)).collect();
        let plain = periods.iter().map(|period| 1.0 / period);
        let name = "original_max_position_embeddings";
        let trained_context = config.optional_size(name)?.or(rope.optional_size(name)?).unwrap_or(context);
        let scaled = |scaling, frequencies| Self { theta, scaling, frequencies, ..Self::NONE };

        let kind_in =
            |rope: &Config| Ok::<_, Finding>(rope.optional::<String>("rope_type")?.or(rope.optional("type")?));
        let kind = kind_in(&config.section("rope_scaling")?)?.or(kind_in(&rope)?);
        let rotary = match (kind.as_deref().unwrap_or("default"), is_phi3) {
            ("default", _) => Ok(scaled(Scaling::None, plain.collect())),
            ("linear", _) => {
                let factor: f32 = rope.required("factor")?;
                Ok(scaled(Scaling::Linear(factor), plain.map(|frequency| frequency / factor).collect()))
            }
            ("llama3", _) => {
                let factor: f32 = rope.required("factor")?;
                let (low, high): (f32, f32) = (rope.required("low_freq_factor")?, rope.required("high_freq_factor")?);
                let stretch = |frequency: f32| {
                    let turns = trained_context as f32 / (TAU / frequency);
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                Ok(scaled(Scaling::Llama3, plain.map(stretch).collect()))
            }
            // Early Phi-3 releases used the other two names for longrope.
            ("longrope", _) | ("su" | "yarn", true) => Self::longrope(&rope, &periods, theta, trained_context, context),
            ("yarn", false) => Self::yarn(&rope, &periods, theta, trained_context, context),
            (other, _) => {
                Err(unsupported(format!("the RoPE scaling `{other}`"), "none, linear, llama3, yarn or longrope"))
            }
        }?;
        let mut numbers = rotary.frequencies.iter().chain(rotary.long_rows.iter().flat_map(|(_, long)| long));
        if !rotary.gain.is_finite() || !numbers.all(|frequency| frequency.is_finite() && *frequency > 0.0) {
            return Err(invalid("rope_theta and the RoPE scaling's factors must be positive"));
        }
        Ok(rotary)
    }

    /// Pairs that turned many times within the trained context keep their frequency, and those that turned less than
    /// once are slowed by the whole factor.
    fn yarn(rope: &Config, periods: &[f32], theta: f32, trained: usize, context: usize) -> Result<Self, Finding> {
        let factor = rope.optional::<f64>("factor")?.unwrap_or(context as f64 / trained as f64);
        let nonzero = |name| Ok::<_, Finding>(rope.optional::<f64>(name)?.filter(|&value| value != 0.0));
        let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let weights = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?);
        let derived_gain = weights.map_or(magnitude(1.0), |(own, all)| magnitude(own) / magnitude(all));

        let pairs = periods.len() as f64;
        let pair_with = |turns: f64| pairs * (trained as f64 / (turns * f64::from(TAU))).ln() / f64::from(theta).ln();
        let mut low = pair_with(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with(nonzero("beta_slow")?.unwrap_or(1.0));
        if rope.optional("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0) as f32, high.min(2.0 * pairs - 1.0) as f32);
        let span = if low == high { 1e-3 } else { high - low };
        let frequencies = periods.iter().enumerate().map(|(pair, period)| {
            let kept = 1.0 - ((pair as f32 - low) / span).clamp(0.0, 1.0);
            1.0 / (factor as f32 * period) * (1.0 - kept) + 1.0 / period * kept
        });
        let gain = rope.optional("attention_factor")?.unwrap_or(derived_gain as f32);
        let is_set = |name| matches!(rope.optional::<Value>(name), Ok(Some(_)));
        let scaling = if is_set("factor") && !YARN_SETTINGS.into_iter().any(is_set) {
            Scaling::PlainYarn { factor: factor as f32, trained }
        } else {
            Scaling::Other("yarn".into())
        };
        Ok(Self { theta, scaling, frequencies: frequencies.collect(), gain, long_rows: None })
    }

    fn longrope(rope: &Config, periods: &[f32], theta: f32, trained: usize, context: usize) -> Result<Self, Finding> {
        let frequencies = |name: &str| {
            let factors: Vec<f32> = rope.required(name)?;
            if factors.len() != periods.len() {
                return Err(invalid(format!("{name} has {} entries, not {}", factors.len(), periods.len())));
            }
            Ok(factors.iter().zip(periods).map(|(factor, period)| 1.0 / (factor * period)).collect())
        };
        let extension = rope.optional::<f64>("factor")?.unwrap_or(context as f64 / trained as f64);
        let derived_gain = (1.0 + extension.max(1.0).ln() / (trained as f64).ln()).sqrt() as f32;
        Ok(Self {
            theta,
            scaling: Scaling::Other("longrope".into()),
            frequencies: frequencies("short_factor")?,
            gain: rope.optional("attention_factor")?.unwrap_or(derived_gain),
            long_rows: Some((trained, frequencies("long_factor")?)),
        })
    }

    /// Three digits of the frequencies' sums: `powf` differs in the last bit between systems.
    pub(super) fn identity(&self) -> Value {
        let summary = |frequencies: &[f32]| format!("{:.2e}", frequencies.iter().map(|value| value.ln()).sum::<f32>());
        let long_rows = self.long_rows.as_ref().map(|(threshold, long)| (threshold, summary(long)));
        json!([summary(&self.frequencies), format!("{:.2e}", self.gain), long_rows])
    }

    /// The features of a head that turn.
    pub fn features(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Which of [`Self::tables`] a row of this many tokens uses.
    pub fn table_for(&self, row_tokens: usize) -> usize {
        usize::from(self.long_rows.as_ref().is_some_and(|(threshold, _)| row_tokens > *threshold))
    }

    pub fn table_count(&self) -> usize {
        usize::from(self.features() > 0) + usize::from(self.long_rows.is_some())
    }

    /// Each is `[positions, features]`: cosines, then sines.
    pub fn tables(&self, positions: usize) -> Vec<Vec<f32>> {
        let table = |frequencies: &Vec<f32>| {
            let mut table = Vec::with_capacity(positions * self.features());
            for position in 0..positions {
                let angles = frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
                table.extend(angles.clone().map(|angle| angle.cos() as f32 * self.gain));
                table.extend(angles.map(|angle| angle.sin() as f32 * self.gain));
            }
            table
        };
        let all = std::iter::once(&self.frequencies).chain(self.long_rows.iter().map(|(_, long)| long));
        all.take(self.table_count()).map(table).collect()
    }
}
