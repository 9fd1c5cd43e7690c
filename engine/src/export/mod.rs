//! An adapter in the forms that other programs run: PEFT's folder, a merged model, or GGUF.

mod gguf;
mod merge;
mod staging;
mod transformers;

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use chrono::Utc;
use luthier_data::Chat;
use luthier_kernels::DType;
use luthier_spec::export::ExportFormat;
use luthier_spec::{DataSpec, Finding};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Result;
use crate::adapter::{ADAPTER_FILES, AdapterLayout, PeftAdapter};
use crate::model::Architecture;
use merge::Merged;
pub use staging::Staging;

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export {
    /// Needs no weights for [`ExportFormat::Adapter`].
    pub model_dir: PathBuf,
    /// PEFT's files, and the tokenizer's if the adapter has its own.
    pub adapter_dir: PathBuf,
    pub format: ExportFormat,
    /// A folder that is empty or not there yet.
    pub output: PathBuf,
}

/// Hears of the bytes of weights written so far, and of their total.
pub type OnProgress<'a> = &'a mut dyn FnMut(u64, u64);

/// Refuses, from `config.json` alone, a format that the model has no form in.
pub fn check(model_dir: &Path, format: ExportFormat) -> std::result::Result<(), Finding> {
    let model = Architecture::read(model_dir)?;
    match format {
        ExportFormat::GgufF16 | ExportFormat::GgufQ8_0 => gguf::check(&model),
        _ => Ok(()),
    }
}

/// The folder whose tokenizer and chat template go with an adapter: its own, if it has them.
pub fn tokenizer_dir<'a>(adapter_dir: &'a Path, model_dir: &'a Path) -> &'a Path {
    if adapter_dir.join(TOKENIZER_CONFIG).exists() { adapter_dir } else { model_dir }
}

/// Holds one layer's matrix in memory at a time. No file appears in the output until all are whole.
pub fn export(job: &Export, progress: OnProgress) -> Result<()> {
    let Export { model_dir, adapter_dir, format, output } = job;
    check(model_dir, *format)?;
    let model = Architecture::read(model_dir)?;
    let adapter = PeftAdapter::read(adapter_dir, &model).map_err(|finding| Finding { param: None, ..finding })?;
    let layout = AdapterLayout::new(&model, &adapter.lora)?;
    let chat = Chat::open(tokenizer_dir(adapter_dir, model_dir), &DataSpec::default(), Utc::now().date_naive())?;
    let merged = || Merged::open(model_dir, &model, &layout, &adapter.parameters);

    let staging = Staging::open(output)?;
    let to = staging.path();
    match format {
        ExportFormat::Adapter => {
            let [config, weights] = ADAPTER_FILES;
            fs::write(to.join(config), fs::read(adapter_dir.join(config))?)?;
            fs::write(to.join(weights), layout.serialize(&[("", &adapter.parameters)])?)?;
            Ok(chat.save(to)?)
        }
        ExportFormat::Merged => transformers::write(&merged()?, &chat, DType::F32, to, progress),
        ExportFormat::MergedBf16 => transformers::write(&merged()?, &chat, DType::Bf16, to, progress),
        ExportFormat::GgufF16 => gguf::write(&merged()?, &chat, gguf::Weights::F16, to, progress),
        ExportFormat::GgufQ8_0 => gguf::write(&merged()?, &chat, gguf::Weights::Q8, to, progress),
    }?;
    Ok(staging.commit()?)
}

fn create(path: &Path) -> io::Result<BufWriter<File>> {
    File::create(path).map(|file| BufWriter::with_capacity(1 << 20, file))
}

fn read_json(dir: &Path, name: &str) -> std::result::Result<Value, Finding> {
    let value = fs::read(dir.join(name)).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    value.map_err(|error| {
        Finding::error("invalid_model", format!("it cannot be read: {error}"), "Download the model again.").file(name)
    })
}
