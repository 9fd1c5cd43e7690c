//! Trying a model: answers from the training decoder, over a key-value cache.

mod decoding;
mod sampling;
mod text;

use std::path::{Path, PathBuf};

use luthier_data::Chat;
use luthier_kernels::{Backend, Matrix};
use luthier_spec::device::DeviceClass;
use luthier_spec::{Finding, JobSpec, LoraSpec, Precision, Quantization};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use decoding::Completion;
pub(crate) use decoding::{Decoding, check_prompt};
pub use sampling::Sampling;

use crate::adapter::{AdapterLayout, PeftAdapter};
use crate::decoder::{Cache, Decoder, Frozen, Halt, Workspace, generation_bytes};
use crate::model::{Architecture, ModelFiles};
use crate::trainer::allocate_vector;
use crate::{Device, Error, OpenDevice, Result, device};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub model_dir: PathBuf,
    /// The settings of the adapters that will be tried. Without them, only the base model can be.
    pub lora: Option<LoraSpec>,
    pub precision: Precision,
    pub quantization: Quantization,
    /// The most tokens of a prompt and its answer. The model's own context also limits them.
    pub context: usize,
}

/// A setup, resolved against its model's config.
struct Described {
    model: Architecture,
    layout: AdapterLayout,
    precision: Precision,
    context: usize,
}

impl Setup {
    fn describe(&self) -> Result<Described> {
        let model = Architecture::read(&self.model_dir)?;
        let mut spec = JobSpec { precision: self.precision, quantization: self.quantization, ..JobSpec::new("", "") };
        model.resolve(&mut spec)?;
        let layout = match &self.lora {
            Some(lora) => layout_of(&model, lora)?,
            None => AdapterLayout::none(&model),
        };
        let (layout, context) = (layout.quantized(&model, spec.quantization), longest_context(&model, self.context));
        Ok(Described { model, layout, precision: spec.precision, context })
    }
}

/// `wanted` tokens, or as many as the model can read.
pub(crate) fn longest_context(model: &Architecture, wanted: usize) -> usize {
    let limits = model.limits();
    if limits.extrapolates { wanted } else { wanted.min(limits.context) }
}

/// Nothing is dropped in generation.
fn layout_of(model: &Architecture, lora: &LoraSpec) -> Result<AdapterLayout> {
    Ok(AdapterLayout::new(model, &LoraSpec { dropout: 0.0, ..lora.clone() })?)
}

/// A PEFT adapter in host memory.
pub struct Adapter {
    pub lora: LoraSpec,
    parameters: Vec<f32>,
}

impl Adapter {
    pub fn read(folder: &Path, model_dir: &Path) -> Result<Self> {
        let PeftAdapter { lora, parameters } = PeftAdapter::read(folder, &Architecture::read(model_dir)?)?;
        Ok(Self { lora, parameters })
    }
}

/// An answer that has begun. It holds device memory until [`Generator::advance`] ends it, with its completion or an
/// error, or until it is discarded.
pub struct Answer {
    decoding: Decoding,
    cache: Option<Cache>,
}

impl Answer {
    /// Those written so far.
    pub fn tokens(&self) -> &[u32] {
        self.decoding.answer()
    }
}

/// A base model on a device. Several answers can be under way on it, each under the adapter set before its turn.
pub struct Generator {
    backend: Box<dyn Backend>,
    described: Described,
    frozen: Frozen,
    workspace: Workspace,
    parameters: Option<Matrix>,
}

impl Generator {
    /// The device memory of a generator with one answer of the whole context. It reads no weights.
    pub fn memory_bytes(setup: &Setup, class: DeviceClass) -> Result<u64> {
        let Described { model, layout, precision, context } = setup.describe()?;
        let sizes = device::sizes(class, &model, precision)?;
        Ok((sizes.overhead_bytes() + generation_bytes(sizes.as_ref(), &model, &layout, context)) as u64)
    }

    /// Starts with no adapter set. [`Error::Busy`] if the device has too little memory free.
    pub fn load(device: Device, setup: &Setup) -> Result<Self> {
        let Described { model, precision, .. } = setup.describe()?;
        Self::load_on(device.open_for(&model, precision)?, setup)
    }

    /// [`Self::load`] on a device that is already open.
    pub fn load_on(OpenDevice { name, mut backend }: OpenDevice, setup: &Setup) -> Result<Self> {
        let described = setup.describe()?;
        let Described { model, layout, context, .. } = &described;
        let (needed, free) =
            (generation_bytes(backend.sizes(), model, layout, *context), backend.capacity()?.free_bytes);
        if needed > free {
            let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
            return Err(Error::Busy(format!("the model needs {needed} MiB, and only {free} MiB of {name} are free")));
        }
        let frozen = Frozen::load(backend.as_mut(), model, layout, &ModelFiles::open(&setup.model_dir)?, *context)?;
        let workspace = Workspace::for_generation(backend.as_mut(), model, layout)?;
        let parameters = setup.lora.as_ref().map(|_| allocate_vector(backend.as_mut(), layout.parameters()));
        let mut generator = Self { parameters: parameters.transpose()?, backend, described, frozen, workspace };
        generator.set_adapter(None)?;
        Ok(generator)
    }

    /// Whether the adapter has the rank, scale and modules that this generator was loaded for.
    pub fn accepts(&self, adapter: &Adapter) -> bool {
        let Described { model, layout, .. } = &self.described;
        let loras = |layout: &AdapterLayout| layout.layers[0].0.clone().map(|shape| shape.lora);
        layout_of(model, &adapter.lora).is_ok_and(|other| loras(&other) == loras(layout))
    }

    /// None gives the base model.
    pub fn set_adapter(&mut self, adapter: Option<&Adapter>) -> Result<()> {
        if adapter.is_some_and(|adapter| !self.accepts(adapter)) {
            let message = "the adapter has another rank, scale or modules than the model was loaded for";
            return Err(
                Finding::error("invalid_adapter", message, "Load the model with this adapter's settings.").into()
            );
        }
        let Some(parameters) = self.parameters else { return Ok(()) };
        match adapter {
            Some(adapter) => self.backend.write(parameters, bytemuck::cast_slice(&adapter.parameters)),
            None => self.backend.zero(parameters),
        }?;
        Ok(self.backend.set_adapter(parameters)?)
    }

    /// The whole answer to `messages`. `on_text` hears each piece of it, and ends it by returning false.
    pub fn generate(
        &mut self,
        chat: &Chat,
        messages: &Value,
        tools: Option<&Value>,
        sampling: &Sampling,
        on_text: &mut dyn FnMut(&str) -> bool,
    ) -> Result<Completion> {
        let mut answer = self.begin(chat, messages, tools, sampling)?;
        loop {
            if let Some(completion) = self.advance(&mut answer, chat, on_text)? {
                return Ok(completion);
            }
        }
    }

    pub fn begin(
        &mut self,
        chat: &Chat,
        messages: &Value,
        tools: Option<&Value>,
        sampling: &Sampling,
    ) -> Result<Answer> {
        self.begin_after(chat, chat.prompt(messages, tools)?, sampling)
    }

    /// [`Self::begin`] for a prompt that is already tokens.
    pub fn begin_after(&mut self, chat: &Chat, prompt: Vec<u32>, sampling: &Sampling) -> Result<Answer> {
        let Described { model, context, .. } = &self.described;
        check_tokens(chat, &prompt, model).map_err(|finding| finding.param("messages"))?;
        let decoding = Decoding::new(prompt, sampling, *context)?;
        Ok(Answer { cache: Some(Cache::allocate(self.backend.as_mut(), model, decoding.limit)?), decoding })
    }

    /// Reads a piece of the prompt, or writes one token. Panics on an answer that has ended.
    pub fn advance(
        &mut self,
        answer: &mut Answer,
        chat: &Chat,
        on_text: &mut dyn FnMut(&str) -> bool,
    ) -> Result<Option<Completion>> {
        let advanced = self.logits(answer).and_then(|logits| Ok(answer.decoding.take(&logits, chat, on_text)?));
        if !matches!(advanced, Ok(None)) {
            self.release(answer.cache.take())?;
        }
        advanced
    }

    pub fn discard(&mut self, answer: Answer) -> Result<()> {
        self.release(answer.cache)
    }

    fn release(&mut self, cache: Option<Cache>) -> Result<()> {
        Ok(cache.map_or(Ok(()), |cache| cache.free(self.backend.as_mut()))?)
    }

    fn logits(&mut self, answer: &mut Answer) -> Result<Vec<f32>> {
        let Self { backend, described, frozen, workspace, .. } = self;
        let decoder = Decoder { model: &described.model, frozen, workspace, dropout: None };
        let cache = answer.cache.as_mut().expect("the answer has not ended");
        match decoder.extend(backend.as_mut(), cache, answer.decoding.input(), &mut || false) {
            Ok(logits) if logits.iter().all(|logit| logit.is_finite()) => Ok(logits),
            Ok(_) => {
                let remedy = "Set `precision: f32`. If that does not help, the weights or the adapter are damaged.";
                Err(Finding::error("non_finite_logits", "the model's output is not finite", remedy).into())
            }
            Err(Halt::Failed(error)) => Err(error.into()),
            Err(Halt::Stopped) => unreachable!("nothing asks it to stop"),
        }
    }
}

/// Refuses a token that was added to the tokenizer but not to the model.
pub(crate) fn check_tokens(chat: &Chat, prompt: &[u32], model: &Architecture) -> std::result::Result<(), Finding> {
    let Some(&token) = prompt.iter().find(|&&token| token as usize >= model.vocabulary) else { return Ok(()) };
    let message = format!("the prompt holds {:?}, which the model has no embedding for", chat.decode(&[token])?);
    Err(Finding::error("token_past_embedding", message, "Take it out of the prompt."))
}
