//! All that can be known of a job without its weights.

use std::path::PathBuf;

use chrono::NaiveDate;
use luthier_data::{Dataset, Encoder, InputFile, ModelLimits, Schedule, check_rows};
use luthier_spec::{Finding, Findings, JobSpec, LoraSpec, MethodType};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::adapter::{AdapterLayout, PeftAdapter};
use crate::generate::{check_prompt, check_tokens, longest_context};
use crate::model::Architecture;
use crate::optimizer::state_bytes;
use crate::origin::Origin;
use crate::pass::common_prefix;
use crate::plan::Demand;
use crate::{Error, Prepared, Result};

/// A spec with its inputs at hand as local files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub spec: JobSpec,
    pub model_dir: PathBuf,
    /// The Hub id without its revision, or the folder, as the adapter should name its base.
    pub model_id: String,
    /// The Hub commit.
    pub model_revision: Option<String>,
    pub training_files: Vec<InputFile>,
    pub validation_files: Vec<InputFile>,
    /// A PEFT folder.
    pub init_adapter: Option<PathBuf>,
    /// A checkpoint folder, Luthier's or a Hugging Face Trainer's.
    pub resume_from: Option<PathBuf>,
    /// Where tokens are kept for later runs on the same data.
    pub token_cache: Option<PathBuf>,
    /// Today, as chat templates see it.
    pub date: NaiveDate,
}

/// Refuses with all that is wrong with the model, the adapter and the data at once.
pub fn preflight(job: Job) -> Result<Prepared> {
    preflight_showing(job, &mut |_| ())
}

/// [`preflight`], telling `on_rows` how many rows of the training or the validation files have been read.
pub fn preflight_showing(mut job: Job, on_rows: &mut dyn FnMut(u64)) -> Result<Prepared> {
    let mut faults = Faults::default();
    let model = faults.note(Architecture::read(&job.model_dir))?;
    let adapter = model.as_ref().map(|model| faults.note(Adapter::read(&mut job, model))).transpose()?.flatten();
    let limits = model.as_ref().map_or(ModelLimits::UNKNOWN, Architecture::limits);
    let data = Data::read(&job, limits, on_rows, &mut faults)?;
    let (Some(model), Some(adapter), Some(data)) = (model, adapter, data) else { return Err(faults.into()) };

    let schedule = faults.note(schedule(&job.spec, &data.training, adapter.origin.as_ref()))?;
    let sample_prompts = faults.note(data.sample_prompts(&job.spec, &model))?;
    let (Some(schedule), Some(sample_prompts)) = (schedule, sample_prompts) else { return Err(faults.into()) };

    let demand = data.demand(&job.spec, &model, &adapter.layout, &sample_prompts);
    job.spec.hyperparameters.max_seq_len.get_or_insert(demand.longest_row);
    let (Data { encoder, training, validation }, Adapter { layout: adapter, start, origin, warnings }) =
        (data, adapter);
    Ok(Prepared {
        job,
        encoder,
        least_training_pass: least_pass(&training),
        training,
        validation,
        schedule,
        model,
        adapter,
        start,
        origin,
        sample_prompts,
        demand,
        warnings,
    })
}

#[derive(Default)]
struct Faults(Vec<Finding>);

impl Faults {
    /// Keeps a refusal for later. Any other error is passed on.
    fn note<T>(&mut self, result: std::result::Result<T, impl Into<Error>>) -> Result<Option<T>> {
        match result.map_err(Into::into) {
            Ok(value) => Ok(Some(value)),
            Err(Error::Refused(findings)) => {
                self.0.extend(findings.0);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

impl From<Faults> for Error {
    fn from(faults: Faults) -> Self {
        Self::Refused(Findings(faults.0))
    }
}

struct Adapter {
    layout: AdapterLayout,
    start: Option<PeftAdapter>,
    origin: Option<Origin>,
    warnings: Vec<Finding>,
}

impl Adapter {
    /// Also resolves the spec's settings that depend on the model or on an earlier adapter.
    fn read(job: &mut Job, model: &Architecture) -> Result<Self> {
        let spec = &mut job.spec;
        model.resolve(spec)?;
        let start = job.init_adapter.as_deref().map(|folder| PeftAdapter::read(folder, model)).transpose()?;
        let origin = job.resume_from.as_deref().map(|folder| Origin::read(folder, model)).transpose()?;
        let given = start.as_ref().map(|start| &start.lora);
        if let Some(lora) = origin.as_ref().map(Origin::lora).or(given) {
            if given.is_some_and(|given| *given != LoraSpec { dropout: given.dropout, ..lora.clone() }) {
                let message = "`init_adapter` and `resume_from` have different LoRA settings";
                let remedy = "Give the adapter that the checkpoint's run started from, or leave `init_adapter` out.";
                return Err(Finding::error("conflicting_fields", message, remedy).param("init_adapter").into());
            }
            spec.lora = lora.clone();
        }
        if spec.method.kind == MethodType::Dpo && start.is_none() {
            origin.iter().try_for_each(Origin::check_base_is_reference)?;
        }
        let mut warnings = Vec::new();
        if spec.method.kind == MethodType::Dpo && spec.lora.dropout > 0.0 {
            let message = format!("DPO trains without the LoRA dropout of {}, as TRL does", spec.lora.dropout);
            let remedy = "None is needed: dropout would add noise to the comparison with the reference.";
            warnings.push(Finding::warning("dropout_not_applied", message, remedy).param("lora.dropout"));
            spec.lora.dropout = 0.0;
        }
        let layout = AdapterLayout::new(model, &spec.lora)?.quantized(model, spec.quantization);
        Ok(Self { layout, start, origin, warnings })
    }
}

fn schedule(spec: &JobSpec, training: &Dataset, origin: Option<&Origin>) -> std::result::Result<Schedule, Finding> {
    let schedule = Schedule::new(training.len(), spec)?;
    let (done, total) = (origin.map_or(0, Origin::step), schedule.total_steps());
    if done < total {
        return Ok(schedule);
    }
    let message = format!("the checkpoint is of step {done}, and this job ends with step {total}");
    let remedy = "Raise hyperparameters.n_epochs or max_steps, or give the folder as `init_adapter` to count from 1.";
    Err(Finding::error("nothing_to_resume", message, remedy).param("resume_from"))
}

/// The most tokens that must be in one pass: a row's, or a pair's with its prompt counted once.
fn least_pass(dataset: &Dataset) -> usize {
    if !dataset.is_pairs() {
        return dataset.longest();
    }
    let pairs = (0..dataset.len()).map(|item| dataset.pair(item).map(|side| side.tokens));
    pairs.map(|[a, b]| a.len() + b.len() - common_prefix(a, b)).max().unwrap_or(0)
}

struct Data {
    encoder: Encoder,
    training: Dataset,
    validation: Option<Dataset>,
}

impl Data {
    fn read(job: &Job, limits: ModelLimits, on_rows: &mut dyn FnMut(u64), faults: &mut Faults) -> Result<Option<Self>> {
        let sets = [&job.training_files, &job.validation_files];
        let Some(encoder) = faults.note(Encoder::open(&job.model_dir, &job.spec, limits, job.date))? else {
            let given = sets.into_iter().filter(|files| !files.is_empty());
            faults.0.extend(given.flat_map(|files| check_rows(files, &job.spec, job.date)));
            return Ok(None);
        };
        let mut encode = |files: &[InputFile]| encoder.encode(files, job.token_cache.as_deref(), on_rows);
        let training = faults.note(encode(sets[0]))?;
        let validation = faults.note((!sets[1].is_empty()).then(|| encode(sets[1])).transpose())?;
        Ok(training.zip(validation).map(|(training, validation)| Self { encoder, training, validation }))
    }

    /// A prompt is a user's turn, or where the rows are raw text, the start of one.
    fn sample_prompts(&self, spec: &JobSpec, model: &Architecture) -> std::result::Result<Vec<Vec<u32>>, Finding> {
        let chat = self.encoder.chat();
        let tokens = |prompt: &String| {
            let tokens = match self.training.is_raw_text() {
                true => chat.text_prompt(prompt)?,
                false => chat.prompt(&json!([{"role": "user", "content": prompt}]), None)?,
            };
            check_tokens(chat, &tokens, model)?;
            check_prompt(tokens.len(), longest_context(model, usize::MAX)).map(|()| tokens)
        };
        let prompts: std::result::Result<_, Finding> = spec.evaluation.sample_prompts.iter().map(tokens).collect();
        prompts.map_err(|finding| finding.param("evaluation.sample_prompts"))
    }

    fn demand(&self, spec: &JobSpec, model: &Architecture, adapter: &AdapterLayout, prompts: &[Vec<u32>]) -> Demand {
        let datasets = || std::iter::once(&self.training).chain(&self.validation);
        let longest_row = datasets().map(Dataset::longest).max().unwrap_or(0);
        let rows_per_step = spec.hyperparameters.batch_size * if self.training.is_pairs() { 2 } else { 1 };
        let all_tokens = datasets().map(|dataset| dataset.tokens() as usize).sum();
        let longest_sample = prompts.iter().map(|prompt| prompt.len() + spec.evaluation.sample_max_tokens).max();
        Demand {
            longest_row,
            least_pass: datasets().map(least_pass).max().unwrap_or(0),
            step_tokens: longest_row.saturating_mul(rows_per_step).min(all_tokens),
            state_bytes: state_bytes(spec.hyperparameters.optimizer, adapter.parameters()),
            cache_tokens: longest_context(model, longest_sample.unwrap_or(0)),
        }
    }
}
