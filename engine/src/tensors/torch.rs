//! The files of `torch.save`: a pickle whose tensors are views of storages that lie beside it.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Cursor};
use std::ops::Range;
use std::path::Path;

use memmap2::MmapOptions;
use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Object, Pickle, malformed};
use super::{Axis, Bytes, Entry, TensorFile, fault, map};

const MAX_DIMENSIONS: usize = 8;

/// Each storage's bytes in the file, by its key.
type Storages = HashMap<String, Range<usize>>;

pub struct TorchFile {
    file: File,
    pickle: Pickle,
    storages: Storages,
}

impl TorchFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let whole = map(&file, &MmapOptions::new())?;
        let (pickle, storages) = if whole.starts_with(b"PK") { read_archive(&whole) } else { read_sequence(&whole) }?;
        if storages.values().any(|storage| storage.end > whole.len()) {
            return Err(malformed());
        }
        Ok(Self { file, pickle, storages })
    }

    pub fn root(&self) -> Object<'_> {
        self.pickle.root()
    }

    /// None unless `object` is a dense tensor that lies within its storage.
    pub fn entry(&self, object: Object) -> Option<Entry> {
        let arguments = view_arguments(object)?;
        let (key, dtype) = storage(arguments.item(0)?)?;
        let sizes = |index| {
            let tuple = arguments.item(index).filter(|tuple| tuple.items().len() <= MAX_DIMENSIONS)?;
            tuple.items().map(Object::size).collect::<Option<Vec<_>>>()
        };
        let (offset, shape, strides) = (arguments.item(1)?.size()?, sizes(2)?, sizes(3)?);
        let axes: Vec<Axis> = shape.iter().zip(strides).map(|(&length, stride)| Axis { length, stride }).collect();

        let (bytes, size) = (self.storages.get(key)?, dtype.bitsize() / 8);
        let available = (bytes.len() / size).checked_sub(offset)?;
        let elements = shape.iter().try_fold(1usize, |product, &length| product.checked_mul(length))?;
        let reach = |span: usize, axis: &Axis| span.checked_add((axis.length - 1).checked_mul(axis.stride)?);
        let span = if elements == 0 { 0 } else { axes.iter().try_fold(1, reach)? };
        let next = |stride, axis: &Axis| (axis.length == 1 || axis.stride == stride).then(|| stride * axis.length);
        (axes.len() == shape.len() && elements.max(span) <= available).then(|| {
            let row_major = elements == 0 || axes.iter().try_rfold(1, next).is_some();
            let axes = (!row_major).then_some(axes);
            Entry { dtype, shape, axes, start: bytes.start + offset * size, length: span * size }
        })
    }

    pub fn bytes(&self, entry: &Entry) -> io::Result<Bytes> {
        entry.bytes(&self.file)
    }

    pub fn floats(&self, entry: &Entry) -> io::Result<Vec<f32>> {
        Ok(entry.floats(&self.file)?.matrix().to_f32())
    }

    /// The file as a dictionary of tensors. Its other values are left out, as transformers ignores them.
    pub(super) fn into_state_dict(self) -> io::Result<TensorFile> {
        let mut tensors = BTreeMap::new();
        for (name, value) in self.root().entries().filter(|&(_, value)| view_arguments(value).is_some()) {
            let name = name.text().ok_or_else(malformed)?;
            let entry = self.entry(value).ok_or_else(|| fault(name, "is of an unknown type, or cut short"))?;
            tensors.insert(name.to_owned(), entry);
        }
        Ok(TensorFile { file: self.file, tensors })
    }
}

/// A tensor's storage, offset, shape and strides.
fn view_arguments(object: Object) -> Option<Object> {
    let (callee, arguments) = object.call()?;
    let (callee, arguments) = match callee {
        "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state" => {
            arguments.item(0)?.call()?
        }
        // A tensor with attributes of its own, such as bitsandbytes' paged ones.
        "torch._tensor._rebuild_from_type_v2" => (arguments.item(0)?.text()?, arguments.item(2)?),
        _ => (callee, arguments),
    };
    matches!(callee, "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2").then_some(arguments)
}

/// The key and the type in `("storage", class, key, device, elements)`.
fn storage(id: Object<'_>) -> Option<(&str, Dtype)> {
    let dtype = match id.item(1)?.text()? {
        "torch.FloatStorage" => Dtype::F32,
        "torch.HalfStorage" => Dtype::F16,
        "torch.BFloat16Storage" => Dtype::BF16,
        "torch.DoubleStorage" => Dtype::F64,
        "torch.ByteStorage" => Dtype::U8,
        "torch.CharStorage" => Dtype::I8,
        "torch.IntStorage" => Dtype::I32,
        "torch.LongStorage" => Dtype::I64,
        "torch.BoolStorage" => Dtype::BOOL,
        _ => return None,
    };
    Some((id.item(2)?.text()?, dtype))
}

/// Since PyTorch 1.6: an uncompressed zip of `NAME/data.pkl` and `NAME/data/KEY`.
fn read_archive(whole: &[u8]) -> io::Result<(Pickle, Storages)> {
    let mut archive = ZipArchive::new(Cursor::new(whole)).map_err(|_| malformed())?;
    let (mut pickle, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index)?;
        let start = member.data_start().ok_or_else(malformed)? as usize;
        let bytes = start..start.saturating_add(member.size() as usize);
        let name = member.name()?;
        match name.split_once('/').map_or("", |(_, inner)| inner) {
            _ if member.compression() != CompressionMethod::Stored => {}
            "data.pkl" => pickle = whole.get(bytes),
            "byteorder" if whole.get(bytes.clone()) != Some(b"little") => {
                return Err(io::Error::other("it is big-endian"));
            }
            inner => storages.extend(inner.strip_prefix("data/").map(|key| (key.to_owned(), bytes))),
        }
    }
    Ok((Pickle::read(&mut pickle.ok_or_else(malformed)?)?, storages))
}

/// Before that: three pickles of preamble, the object, a list of keys, and each key's storage after its length.
fn read_sequence(whole: &[u8]) -> io::Result<(Pickle, Storages)> {
    let mut rest = whole;
    for _ in 0..3 {
        Pickle::read(&mut rest)?;
    }
    let (pickle, keys) = (Pickle::read(&mut rest)?, Pickle::read(&mut rest)?);
    let types: HashMap<&str, Dtype> = pickle.objects().filter_map(storage).collect();
    let locate = |key: Object| {
        let key = key.text()?;
        let elements = usize::try_from(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?)).ok()?;
        let start = whole.len() - rest.len();
        let bytes = rest.split_off(..elements.checked_mul(types.get(key)?.bitsize() / 8)?)?;
        Some((key.to_owned(), start..start + bytes.len()))
    };
    let storages = keys.root().items().map(locate).collect::<Option<_>>().ok_or_else(malformed)?;
    Ok((pickle, storages))
}
