//! A file's bytes as text: decompressed, in UTF-8, and with "\n" for every line end.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use luthier_spec::Finding;

use crate::limits;

const HEAD_BYTES: u64 = 64 << 10;
const GZIP: &[u8] = &[0x1f, 0x8b];
const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

pub type Text = BufReader<Box<dyn Read>>;

pub struct Source {
    /// How the text starts, for telling its format.
    pub head: String,
    /// All of it. It is not checked here, so that bad bytes can be reported with their line.
    pub text: Text,
}

impl Source {
    pub fn open(path: &Path) -> io::Result<Self> {
        let limit = limits::expanded_bytes(path.metadata()?.len());
        let bytes = match decompressed(path)? {
            Some(bytes) => bytes,
            None => Box::new(File::open(path)?),
        };
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let mut text = LineEnds { inner: decoded, after_return: false, read: 0, limit };
        let mut head = Vec::new();
        text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok(Self {
            head: String::from_utf8_lossy(&head).into_owned(),
            text: BufReader::with_capacity(1 << 16, Box::new(Cursor::new(head).chain(text))),
        })
    }
}

/// None unless the file is compressed.
pub fn decompressed(path: &Path) -> io::Result<Option<Box<dyn Read>>> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(match file.fill_buf()? {
        start if start.starts_with(GZIP) => Some(Box::new(flate2::bufread::MultiGzDecoder::new(file))),
        start if start.starts_with(ZSTD) => Some(Box::new(zstd::Decoder::with_buffer(file)?)),
        _ => None,
    })
}

pub fn expands_too_far(limit: u64) -> Finding {
    let message = format!("The file expands to more than {} MiB, the limit for its size", limit >> 20);
    Finding::error("file_expands_too_far", message, "Decompress it first.")
}

/// Turns "\r\n" and "\r" into "\n", and fails past `limit` bytes.
struct LineEnds<R> {
    inner: R,
    after_return: bool,
    read: u64,
    limit: u64,
}

impl<R: Read> Read for LineEnds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.inner.read(buffer)?;
            self.read += len as u64;
            if self.read > self.limit {
                return Err(io::Error::other(expands_too_far(self.limit)));
            }
            if len == 0 || !(self.after_return || buffer[..len].contains(&b'\r')) {
                return Ok(len);
            }
            let mut kept = 0;
            for index in 0..len {
                let byte = buffer[index];
                if !(self.after_return && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.after_return = byte == b'\r';
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}
