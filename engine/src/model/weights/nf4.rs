//! A weight as bitsandbytes saves it in 4 bits: its codes under its own name, and the rest under that name's suffixes.

use std::io;

use luthier_kernels::{Nf4Matrix, Nf4Scales};
use serde::Deserialize;

use super::{ModelFiles, TensorSource};
use crate::tensors::fault;

/// JSON, in a tensor of bytes.
#[derive(Deserialize)]
struct QuantState {
    shape: [usize; 2],
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

fn bytes(files: &ModelFiles, name: &str) -> io::Result<Vec<u8>> {
    Ok((*files.holder(name)?.bytes(name)?).as_ref().to_vec())
}

fn state(files: &ModelFiles, name: &str) -> io::Result<Option<QuantState>> {
    let [nf4, fp4] = ["nf4", "fp4"].map(|kind| format!("{name}.quant_state.bitsandbytes__{kind}"));
    if files.contains(&fp4) {
        return Err(fault(name, "is in fp4, which Luthier does not implement"));
    }
    let parse =
        || serde_json::from_slice(&bytes(files, &nf4)?).map_err(|error| fault(&nf4, format!("is bad: {error}")));
    files.contains(&nf4).then(parse).transpose()
}

/// None for a tensor that is not in 4 bits.
pub fn shape(files: &ModelFiles, name: &str) -> io::Result<Option<[usize; 2]>> {
    let Some(QuantState { shape: [rows, cols], .. }) = state(files, name)? else { return Ok(None) };
    let code_bytes = (*files.holder(name)?.bytes(name)?).as_ref().len();
    if rows.checked_mul(cols) != Some(2 * code_bytes) {
        return Err(fault(name, "does not have the codes of its shape"));
    }
    Ok(Some([rows, cols]))
}

pub fn read(files: &ModelFiles, name: &str, [rows, cols]: [usize; 2]) -> io::Result<Option<Nf4Matrix>> {
    let Some(state) = state(files, name)? else { return Ok(None) };
    if state.shape != [rows, cols] {
        return Err(fault(name, format!("has the shape {:?}, not {:?}", state.shape, [rows, cols])));
    }
    let blocks = [state.blocksize, state.nested_blocksize.unwrap_or(Nf4Matrix::GROUP)];
    if blocks != [Nf4Matrix::BLOCK, Nf4Matrix::GROUP] {
        return Err(fault(name, format!("has the block sizes {blocks:?}, which Luthier does not implement")));
    }
    let [_, blocks, groups] = Nf4Matrix::lengths(rows * cols);
    let floats = |name: &str, count| io::Result::Ok(files.holder(name)?.read(name, &[count])?.matrix().to_f32());
    let absmax = format!("{name}.absmax");
    let scales = match state.nested_offset {
        None => Nf4Scales::Plain(floats(&absmax, blocks)?),
        Some(offset) => {
            let group_scales = floats(&format!("{name}.nested_absmax"), groups)?;
            Nf4Scales::Double { codes: bytes(files, &absmax)?, group_scales, offset }
        }
    };
    // The codes may be typed as anything: `bnb_4bit_quant_storage` only relabels their bytes.
    let matrix = Nf4Matrix { rows, cols, codes: bytes(files, name)?, scales };
    if matrix.is_whole() { Ok(Some(matrix)) } else { Err(fault(name, "lacks some of its codes or scales")) }
}
