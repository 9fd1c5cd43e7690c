//! A model's weights on disk: safetensors or PyTorch's files, in one piece or in shards with an index.

mod nf4;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io;
use std::path::Path;

use luthier_kernels::Nf4Matrix;
use luthier_spec::Finding;
use safetensors::Dtype;
use serde::Deserialize;

use crate::tensors::{self, Bytes, Entry, Tensor, TensorFile};

/// In transformers' order of preference.
const SINGLE_FILES: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

pub trait TensorSource {
    fn contains(&self, name: &str) -> bool;
    /// A weight that the files hold in 4 bits comes as f32.
    fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor, Finding>;
    /// The weight `name`, of `[outputs, inputs]`, if the files hold it in 4 bits.
    fn read_nf4(&self, _name: &str, _shape: [usize; 2]) -> Result<Option<Nf4Matrix>, Finding> {
        Ok(None)
    }
}

pub struct ModelFiles {
    /// The single file, or the index.
    name: String,
    shards: Vec<TensorFile>,
}

/// A tensor as [`TensorSource::read`] would give it.
pub struct Listed<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub is_4_bit: bool,
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl ModelFiles {
    pub fn open(model_dir: &Path) -> Result<Self, Finding> {
        let mut candidates = SINGLE_FILES.into_iter().flat_map(|name| [name.into(), format!("{name}.index.json")]);
        let name = candidates.find(|name| model_dir.join(name).exists()).ok_or_else(|| {
            unreadable(SINGLE_FILES[0], format!("there is no {}, whole or in shards", SINGLE_FILES.join(" or ")))
        })?;
        let shard_names: BTreeSet<String> = if SINGLE_FILES.contains(&name.as_str()) {
            [name.clone()].into()
        } else {
            let text = std::fs::read(model_dir.join(&name)).map_err(|error| unreadable(&name, error))?;
            let index: ShardIndex = serde_json::from_slice(&text).map_err(|error| unreadable(&name, error))?;
            index.weight_map.into_values().collect()
        };
        let open = |shard: &String| {
            if Path::new(shard).file_name() != Some(shard.as_ref()) {
                return Err(unreadable(&name, format!("the shard {shard} is outside the model's folder")));
            }
            TensorFile::open(&model_dir.join(shard)).map_err(|error| unreadable(shard, error))
        };
        let shards = shard_names.iter().map(open).collect::<Result<_, _>>()?;
        Ok(Self { name, shards })
    }

    /// Every tensor once, but for those that only describe a 4-bit weight.
    pub fn list(&self) -> Result<Vec<Listed<'_>>, Finding> {
        let names: BTreeSet<&str> = self.shards.iter().flat_map(TensorFile::names).collect();
        let describes_another = |name: &str| name.find(".weight.").is_some_and(|end| names.contains(&name[..end + 7]));
        let list = |name| {
            let Entry { dtype, shape, .. } = self.entry(name)?;
            Ok(match nf4::shape(self, name)? {
                Some(shape) => Listed { name, dtype: Dtype::F32, shape: shape.into(), is_4_bit: true },
                None => Listed { name, dtype: *dtype, shape: shape.clone(), is_4_bit: false },
            })
        };
        self.blame(names.iter().copied().filter(|name| !describes_another(name)).map(list).collect())
    }

    /// Of a tensor of any type.
    pub fn read_bytes(&self, name: &str) -> Result<Bytes, Finding> {
        self.blame(self.holder(name).and_then(|shard| shard.bytes(name)))
    }

    fn holder(&self, name: &str) -> io::Result<&TensorFile> {
        self.shards.iter().find(|shard| shard.contains(name)).ok_or_else(|| tensors::fault(name, "is missing"))
    }

    fn entry(&self, name: &str) -> io::Result<&Entry> {
        self.holder(name)?.entry(name)
    }

    fn blame<T>(&self, result: io::Result<T>) -> Result<T, Finding> {
        result.map_err(|error| unreadable(&self.name, error))
    }
}

impl TensorSource for ModelFiles {
    fn contains(&self, name: &str) -> bool {
        self.shards.iter().any(|shard| shard.contains(name))
    }

    fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor, Finding> {
        if let &[rows, cols] = shape
            && let Some(packed) = self.read_nf4(name, [rows, cols])?
        {
            return Ok(Tensor::from_f32(rows, cols, &packed.dequantize(0..rows)));
        }
        self.blame(self.holder(name).and_then(|shard| shard.read(name, shape)))
    }

    fn read_nf4(&self, name: &str, shape: [usize; 2]) -> Result<Option<Nf4Matrix>, Finding> {
        self.blame(nf4::read(self, name, shape))
    }
}

fn unreadable(file: &str, cause: impl Display) -> Finding {
    let remedy = "Name a model whose weights are whole and match its config.json, or download it again.";
    Finding::error("invalid_weights", format!("the model's weights cannot be read: {cause}"), remedy)
        .param("model")
        .file(file)
}
