//! A merged model as transformers and vLLM read it: safetensors under the base model's own names.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use luthier_data::Chat;
use luthier_kernels::DType;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, json};

use super::merge::Merged;
use super::{OnProgress, create, read_json};
use crate::Result;
use crate::model::Listed;
use crate::tensors::float_type;

const SHARD_BYTES: usize = 5_000_000_000;
/// Rounding takes a copy of this many rows at a time.
const ROWS: usize = 256;
/// Kept from the base model, where it has them.
const SETTINGS: [&str; 3] = ["generation_config.json", "preprocessor_config.json", "processor_config.json"];

/// In f32, the tensors that the adapter leaves alone keep their own type, which loses nothing.
pub fn write(merged: &Merged, chat: &Chat, dtype: DType, to: &Path, progress: OnProgress) -> Result<()> {
    let mut tensors = merged.files.list()?;
    for tensor in &mut tensors {
        if tensor.is_4_bit && merged.model.transposed {
            tensor.shape.reverse();
        }
        if dtype == DType::Bf16 && float_type(tensor.dtype).is_some() {
            tensor.dtype = Dtype::BF16;
        } else if merged.is_adapted(tensor.name) {
            tensor.dtype = Dtype::F32;
        }
    }
    let (mut written, total) = (0, tensors.iter().map(size).sum::<usize>());
    let mut shards = split(tensors, SHARD_BYTES);
    let (count, mut weight_map) = (shards.len(), Map::new());
    for (number, shard) in (1..).zip(&mut shards) {
        let name =
            if count == 1 { "model".into() } else { format!("model-{number:05}-of-{count:05}") } + ".safetensors";
        // The widest types first, which aligns every tensor.
        shard.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.bitsize()));
        let mut file = create(&to.join(&name))?;
        file.write_all(&header(shard)?)?;
        for tensor in shard.iter() {
            write_tensor(merged, tensor, &mut file)?;
            weight_map.insert(tensor.name.into(), json!(name));
            written += size(tensor);
            progress(written as u64, total as u64);
        }
        file.flush()?;
    }
    if count > 1 {
        let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
        fs::write(to.join("model.safetensors.index.json"), format!("{index:#}"))?;
    }
    write_config(merged.model_dir, dtype, to)?;
    Ok(chat.save(to)?)
}

fn size(tensor: &Listed) -> usize {
    tensor.shape.iter().fold(tensor.dtype.bitsize(), |bits, &length| bits.saturating_mul(length)) / 8
}

fn split(tensors: Vec<Listed>, limit: usize) -> Vec<Vec<Listed>> {
    let (mut shards, mut filled) = (Vec::<Vec<Listed>>::new(), 0);
    for tensor in tensors {
        filled += size(&tensor);
        match shards.last_mut() {
            Some(shard) if filled <= limit => shard.push(tensor),
            _ => {
                filled = size(&tensor);
                shards.push(vec![tensor]);
            }
        }
    }
    shards
}

/// The library writes only tensors that are all in hand, or that cannot fail to arrive.
fn header(tensors: &[Listed]) -> io::Result<Vec<u8>> {
    let mut end = 0;
    let places = tensors.iter().map(|tensor| {
        let start = end;
        end += size(tensor);
        (
            tensor.name.into(),
            TensorInfo { dtype: tensor.dtype, shape: tensor.shape.clone(), data_offsets: (start, end) },
        )
    });
    let metadata = Metadata::new(Some([("format".into(), "pt".into())].into()), places.collect());
    let mut text = serde_json::to_vec(&metadata.map_err(io::Error::other)?)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

fn write_tensor(merged: &Merged, tensor: &Listed, file: &mut impl Write) -> Result<()> {
    let Some(dtype) = float_type(tensor.dtype) else {
        return Ok(file.write_all((*merged.files.read_bytes(tensor.name)?).as_ref())?);
    };
    let values = merged.read(tensor.name, &tensor.shape)?;
    let matrix = values.matrix();
    for start in (0..matrix.rows).step_by(ROWS) {
        file.write_all(&matrix.slice_rows(start..matrix.rows.min(start + ROWS)).to_bytes(dtype))?;
    }
    Ok(())
}

fn write_config(model_dir: &Path, dtype: DType, to: &Path) -> Result<()> {
    let mut config = read_json(model_dir, "config.json")?;
    let dtype = json!(if dtype == DType::Bf16 { "bfloat16" } else { "float32" });
    for section in ["", "/text_config"] {
        if let Some(fields) = config.pointer_mut(section).and_then(|fields| fields.as_object_mut()) {
            // `auto_map` names the repository's own code, which is not copied.
            fields.retain(|name, _| !["quantization_config", "auto_map"].contains(&name.as_str()));
            fields.extend(["dtype", "torch_dtype"].map(|name| (name.into(), dtype.clone())));
        }
    }
    fs::write(to.join("config.json"), format!("{config:#}"))?;
    for name in SETTINGS.into_iter().filter(|name| model_dir.join(name).exists()) {
        fs::write(to.join(name), fs::read(model_dir.join(name))?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_passes_the_limit_only_with_one_tensor() {
        let tensor = |bytes| Listed { name: "", dtype: Dtype::U8, shape: vec![bytes], is_4_bit: false };
        let shards = split([12, 4, 6, 1, 9, 3].map(tensor).into(), 10);
        let sizes: Vec<Vec<usize>> = shards.iter().map(|shard| shard.iter().map(size).collect()).collect();
        assert_eq!(sizes, [vec![12], vec![4, 6], vec![1, 9], vec![3]]);
    }
}
