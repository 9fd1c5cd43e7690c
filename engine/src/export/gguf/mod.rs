//! A merged model as llama.cpp and Ollama run it.

mod family;
mod file;
mod modelfile;
mod vocabulary;

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use candle_core::Device;
use candle_core::quantized::{GgmlDType, QTensor};
use luthier_data::Chat;
use luthier_kernels::HostMatrix;
use luthier_spec::Finding;
use rayon::prelude::*;

use super::merge::Merged;
use super::{OnProgress, create};
use crate::Result;
use crate::model::{Architecture, TensorSource};
use crate::tensors::Tensor;
use family::{Family, Origin};
use file::{ALIGNMENT, TensorInfo, Value};
use modelfile::Turns;
use vocabulary::Vocabulary;

const FILE: &str = "model.gguf";
/// Converted at a time, on all cores.
const ROWS: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub enum Weights {
    F16,
    Q8,
}

impl Weights {
    /// Vectors stay in f32, and rows that are not whole blocks of Q8_0 in f16.
    fn dtype(self, shape: &[usize]) -> GgmlDType {
        match *shape {
            [_] => GgmlDType::F32,
            [_, cols] if self == Self::Q8 && cols.is_multiple_of(GgmlDType::Q8_0.block_size()) => GgmlDType::Q8_0,
            _ => GgmlDType::F16,
        }
    }
}

fn unsupported(what: impl std::fmt::Display) -> Finding {
    let remedy = "Export it as merged, and convert that with llama.cpp's convert_hf_to_gguf.py.";
    Finding::error("unsupported_export", format!("Luthier cannot write GGUF for {what}"), remedy).param("format")
}

pub fn check(model: &Architecture) -> std::result::Result<(), Finding> {
    Family::new(model).map(drop)
}

pub fn write(merged: &Merged, chat: &Chat, weights: Weights, to: &Path, progress: OnProgress) -> Result<()> {
    let model = merged.model;
    let family = Family::new(model)?;
    let turns = Turns::probe(chat)?;
    let vocabulary = Vocabulary::read(chat, &to.join("tokenizer"), model.vocabulary, &turns)?;

    let mut metadata = family.metadata();
    metadata.push(("general.file_type".into(), Value::Count(if weights == Weights::Q8 { 7 } else { 1 })));
    metadata.push(("general.quantization_version".into(), Value::Count(2)));
    metadata.extend(vocabulary.metadata);
    let is_stored = |name: &str| merged.files.contains(&merged.stored_name(name));
    let describe = |(name, shape, origin): (String, Vec<usize>, _)| {
        (TensorInfo { name, dtype: weights.dtype(&shape), shape }, origin)
    };
    let tensors: Vec<(TensorInfo, Origin)> = family.tensors(is_stored).into_iter().map(describe).collect();

    let mut file = create(&to.join(FILE))?;
    file::write_header(&mut file, &metadata, &tensors.iter().map(|(info, _)| info).collect::<Vec<_>>())?;
    let (mut written, total) = (0, tensors.iter().map(|(info, _)| info.bytes() as u64).sum());
    for (info, origin) in &tensors {
        let values = match origin {
            Origin::Stored(name) => merged.read(&merged.stored_name(name), &info.shape)?,
            Origin::Rotated(name) => {
                pair_neighbours(merged.read(&merged.stored_name(name), &info.shape)?, model.head_size)
            }
            Origin::Computed(values) => Tensor::from_f32(1, values.len(), values),
        };
        write_tensor(&mut file, info, values.matrix())?;
        written += info.bytes() as u64;
        progress(written, total);
    }
    file.flush()?;
    Ok(fs::write(to.join("Modelfile"), turns.modelfile(FILE, vocabulary.added_bos.as_deref(), &vocabulary.stops))?)
}

/// transformers turns feature `i` of a head with feature `i + head_size / 2`, and llama.cpp's Llama turns neighbours.
fn pair_neighbours(tensor: Tensor, head_size: usize) -> Tensor {
    let HostMatrix { dtype, rows, cols, bytes } = tensor.matrix();
    let outputs = if rows == 1 { cols } else { rows };
    let (output_bytes, half) = (bytes.len() / outputs, head_size / 2);
    let mut paired = Vec::with_capacity(bytes.len());
    for head in bytes.chunks(head_size * output_bytes) {
        let (first, second) = head.split_at(half * output_bytes);
        for (first, second) in first.chunks(output_bytes).zip(second.chunks(output_bytes)) {
            paired.extend_from_slice(first);
            paired.extend_from_slice(second);
        }
    }
    Tensor::new(dtype, rows, cols, paired)
}

fn write_tensor(file: &mut impl Write, info: &TensorInfo, matrix: HostMatrix) -> Result<()> {
    let encode = |row: usize| -> Result<Vec<u8>> {
        let values = matrix.slice_rows(row..row + 1).to_f32();
        if info.dtype == GgmlDType::F16 && !values.iter().all(|value| value.abs() <= half::f16::MAX.to_f32()) {
            return Err(unsupported(format!("the tensor {}, whose values are beyond f16's range", info.name)).into());
        }
        let row = candle_core::Tensor::from_vec(values, matrix.cols, &Device::Cpu);
        let bytes = row.and_then(|row| Ok(QTensor::quantize(&row, info.dtype)?.data()?.into_owned()));
        Ok(bytes.map_err(io::Error::other)?)
    };
    for start in (0..matrix.rows).step_by(ROWS) {
        let rows = (start..matrix.rows.min(start + ROWS)).into_par_iter().map(encode);
        rows.collect::<Result<Vec<_>>>()?.iter().try_for_each(|row| file.write_all(row))?;
    }
    Ok(file.write_all(&[0; ALIGNMENT][..info.bytes().next_multiple_of(ALIGNMENT) - info.bytes()])?)
}
