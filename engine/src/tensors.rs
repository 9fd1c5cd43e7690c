//! Files of named tensors: safetensors, and what `torch.save` writes.

mod pickle;
mod torch;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use luthier_kernels::{DType, HostMatrix};
use memmap2::{Mmap, MmapOptions};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

pub use pickle::Object;
pub use torch::TorchFile;

pub type Bytes = Box<dyn AsRef<[u8]>>;

/// One tensor's values, as a matrix; a vector is one row.
pub struct Tensor {
    dtype: DType,
    rows: usize,
    cols: usize,
    bytes: Bytes,
}

impl Tensor {
    pub fn new(dtype: DType, rows: usize, cols: usize, bytes: Vec<u8>) -> Self {
        Self { dtype, rows, cols, bytes: Box::new(bytes) }
    }

    pub fn from_f32(rows: usize, cols: usize, values: &[f32]) -> Self {
        Self::new(DType::F32, rows, cols, bytemuck::cast_slice(values).to_vec())
    }

    pub fn matrix(&self) -> HostMatrix<'_> {
        HostMatrix { dtype: self.dtype, rows: self.rows, cols: self.cols, bytes: (*self.bytes).as_ref() }
    }

    pub fn transposed(&self) -> Self {
        let axes = [Axis { length: self.cols, stride: 1 }, Axis { length: self.rows, stride: self.cols }];
        let mut bytes = Vec::with_capacity(self.matrix().bytes.len());
        gather(self.matrix().bytes, self.dtype.size(), &axes, &mut bytes);
        Self::new(self.dtype, self.cols, self.rows, bytes)
    }
}

/// In elements.
#[derive(Clone, Copy)]
struct Axis {
    length: usize,
    stride: usize,
}

/// Appends a strided view's elements, of `size` bytes each, in row-major order.
fn gather(from: &[u8], size: usize, axes: &[Axis], to: &mut Vec<u8>) {
    let Some((axis, inner)) = axes.split_first() else { return to.extend_from_slice(&from[..size]) };
    let starts = (0..axis.length).map(|index| index * axis.stride * size);
    match (inner, size) {
        ([], 2) => starts.for_each(|start| to.extend_from_slice(&from[start..start + 2])),
        ([], 4) => starts.for_each(|start| to.extend_from_slice(&from[start..start + 4])),
        _ => starts.for_each(|start| gather(&from[start..], size, inner, to)),
    }
}

/// Where a tensor lies in its file.
pub struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Only for a view that is not row-major.
    axes: Option<Vec<Axis>>,
    start: usize,
    length: usize,
}

pub fn float_type(dtype: Dtype) -> Option<DType> {
    match dtype {
        Dtype::F32 => Some(DType::F32),
        Dtype::BF16 => Some(DType::Bf16),
        Dtype::F16 => Some(DType::F16),
        _ => None,
    }
}

impl Entry {
    fn bytes(&self, file: &File) -> io::Result<Bytes> {
        let mapped = map(file, MmapOptions::new().offset(self.start as u64).len(self.length))?;
        let Some(axes) = &self.axes else { return Ok(Box::new(mapped)) };
        let mut bytes = Vec::new();
        gather(&mapped, self.dtype.bitsize() / 8, axes, &mut bytes);
        Ok(Box::new(bytes))
    }

    fn floats(&self, file: &File) -> io::Result<Tensor> {
        let unlike = || io::Error::other(format!("is {}, not F32, BF16 or F16", self.dtype));
        let (&cols, rows) = self.shape.split_last().unwrap_or((&1, &[]));
        let dtype = float_type(self.dtype).ok_or_else(unlike)?;
        Ok(Tensor { dtype, rows: rows.iter().product(), cols, bytes: self.bytes(file)? })
    }
}

/// Tensors are mapped one at a time, so reading a model never holds more of it than the tensors in hand.
pub struct TensorFile {
    file: File,
    tensors: BTreeMap<String, Entry>,
}

impl TensorFile {
    /// A `.bin` file is PyTorch's, and any other is safetensors.
    pub fn open(path: &Path) -> io::Result<Self> {
        if path.extension().is_some_and(|extension| extension == "bin") {
            return TorchFile::open(path)?.into_state_dict();
        }
        let file = File::open(path)?;
        let (header, metadata) = SafeTensors::read_metadata(&map(&file, &MmapOptions::new())?)
            .map_err(|error| io::Error::other(format!("it is cut short or not a safetensors file ({error})")))?;
        let tensors = metadata.tensors().into_iter().map(|(name, info)| {
            let (start, end) = info.data_offsets;
            let (start, length) = (size_of::<u64>() + header + start, end - start);
            (name, Entry { dtype: info.dtype, shape: info.shape.clone(), axes: None, start, length })
        });
        Ok(Self { file, tensors: tensors.collect() })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn entry(&self, name: &str) -> io::Result<&Entry> {
        self.tensors.get(name).ok_or_else(|| fault(name, "is missing"))
    }

    /// The row-major bytes of a tensor of any type.
    pub fn bytes(&self, name: &str) -> io::Result<Bytes> {
        self.entry(name)?.bytes(&self.file)
    }

    /// The tensor `name`, which must be floating-point and have `shape`.
    pub fn read(&self, name: &str, shape: &[usize]) -> io::Result<Tensor> {
        let entry = self.entry(name)?;
        if entry.shape != shape {
            return Err(fault(name, format!("has the shape {:?}, not {shape:?}", entry.shape)));
        }
        entry.floats(&self.file).map_err(|error| fault(name, error))
    }
}

pub fn fault(name: &str, what: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("the tensor {name} {what}"))
}

fn map(file: &File, options: &MmapOptions) -> io::Result<Mmap> {
    // SAFETY: model and checkpoint files are replaced by renaming, never rewritten, while a job reads them.
    unsafe { options.map(file) }
}

/// A safetensors file of f32 tensors, given as name, shape and values.
pub fn serialize<'a>(tensors: impl Iterator<Item = (String, [usize; 2], &'a [f32])>) -> io::Result<Vec<u8>> {
    let views = tensors.map(|(name, shape, values)| {
        let view = TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values));
        (name, view.expect("the values fill the shape"))
    });
    safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).map_err(io::Error::other)
}
