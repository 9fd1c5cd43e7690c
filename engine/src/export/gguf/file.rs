//! GGUF's container, version 3, written one tensor at a time. candle's writer wants them all in memory.

use std::io::{self, Write};

use candle_core::quantized::GgmlDType;

pub const ALIGNMENT: usize = 32;

pub enum Value {
    Count(usize),
    /// Only in lists.
    Int(i32),
    Float(f32),
    Flag(bool),
    Text(String),
    /// Of one type.
    List(Vec<Value>),
}

pub type Metadata = Vec<(String, Value)>;

impl Value {
    fn type_code(&self) -> u32 {
        match self {
            Self::Count(_) => 4,
            Self::Int(_) => 5,
            Self::Float(_) => 6,
            Self::Flag(_) => 7,
            Self::Text(_) => 8,
            Self::List(_) => 9,
        }
    }

    fn append_to(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Count(count) => bytes.extend((*count as u32).to_le_bytes()),
            Self::Int(number) => bytes.extend(number.to_le_bytes()),
            Self::Float(number) => bytes.extend(number.to_le_bytes()),
            Self::Flag(flag) => bytes.push((*flag).into()),
            Self::Text(text) => append_text(text, bytes),
            Self::List(items) => {
                bytes.extend(items.first().map_or(8, Self::type_code).to_le_bytes());
                append_size(items.len(), bytes);
                items.iter().for_each(|item| item.append_to(bytes));
            }
        }
    }
}

fn append_size(size: usize, bytes: &mut Vec<u8>) {
    bytes.extend((size as u64).to_le_bytes());
}

fn append_text(text: &str, bytes: &mut Vec<u8>) {
    append_size(text.len(), bytes);
    bytes.extend(text.as_bytes());
}

pub struct TensorInfo {
    pub name: String,
    /// Row-major.
    pub shape: Vec<usize>,
    /// F32, F16 or Q8_0.
    pub dtype: GgmlDType,
}

impl TensorInfo {
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() / self.dtype.block_size() * self.dtype.type_size()
    }

    fn type_code(&self) -> u32 {
        match self.dtype {
            GgmlDType::F32 => 0,
            GgmlDType::F16 => 1,
            _ => 8,
        }
    }
}

/// The tensors follow in this order, each padded to [`ALIGNMENT`].
pub fn write_header(file: &mut impl Write, metadata: &Metadata, tensors: &[&TensorInfo]) -> io::Result<()> {
    let mut bytes = [*b"GGUF", 3u32.to_le_bytes()].concat();
    append_size(tensors.len(), &mut bytes);
    append_size(metadata.len(), &mut bytes);
    for (key, value) in metadata {
        append_text(key, &mut bytes);
        bytes.extend(value.type_code().to_le_bytes());
        value.append_to(&mut bytes);
    }
    let mut offset = 0;
    for tensor in tensors {
        append_text(&tensor.name, &mut bytes);
        bytes.extend((tensor.shape.len() as u32).to_le_bytes());
        tensor.shape.iter().rev().for_each(|&length| append_size(length, &mut bytes));
        bytes.extend(tensor.type_code().to_le_bytes());
        append_size(offset, &mut bytes);
        offset += tensor.bytes().next_multiple_of(ALIGNMENT);
    }
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    file.write_all(&bytes)
}
