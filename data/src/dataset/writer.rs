//! Sequences on their way into a dataset.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use bytemuck::cast_slice;
use memmap2::Mmap;
use sha2::{Digest, Sha256};

use super::{Dataset, Entry, Facts};

/// One sequence being built. `trained[i]` says whether predicting `ids[i]` carries loss.
#[derive(Default)]
pub struct Tokens {
    pub ids: Vec<u32>,
    pub trained: Vec<bool>,
}

impl Tokens {
    pub fn all_trained(ids: Vec<u32>) -> Self {
        Self { trained: vec![true; ids.len()], ids }
    }

    pub fn push(&mut self, id: u32, trained: bool) {
        self.ids.push(id);
        self.trained.push(trained);
    }

    /// Keeps at most `limit` tokens, and of those only the ones that the loss depends on: perhaps none.
    pub fn trim(&mut self, limit: usize) {
        self.trained.truncate(limit);
        if let Some(first) = self.trained.first_mut() {
            *first = false; // Nothing predicts the first token.
        }
        let len = self.trained.iter().rposition(|&trained| trained).map_or(0, |last| last + 1);
        self.ids.truncate(len);
        self.trained.truncate(len);
    }
}

pub struct DatasetWriter {
    entries: BufWriter<File>,
    ids: BufWriter<File>,
    trained: BufWriter<File>,
    facts: Facts,
    fingerprint: Sha256,
}

impl DatasetWriter {
    pub fn new() -> io::Result<Self> {
        let file = || tempfile::tempfile().map(|file| BufWriter::with_capacity(1 << 18, file));
        let (entries, ids, trained) = (file()?, file()?, file()?);
        Ok(Self { entries, ids, trained, facts: Facts::default(), fingerprint: Sha256::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.facts.tokens == 0
    }

    /// `tokens` has been trimmed, and is not empty.
    pub fn push(&mut self, row: u64, tokens: &Tokens) -> io::Result<()> {
        let (ids, trained): (&[u8], &[u8]) = (cast_slice(&tokens.ids), cast_slice(&tokens.trained));
        let digest = Sha256::new().chain_update(ids).chain_update(trained).finalize();
        let hash = bytemuck::pod_read_unaligned(&digest[..8]);
        let entry = Entry { row, start: self.facts.tokens, len: tokens.ids.len() as u64, hash };
        self.fingerprint.update(digest);
        self.facts.longest = self.facts.longest.max(tokens.ids.len());
        self.facts.tokens += entry.len;
        self.facts.trained_tokens += tokens.trained.iter().filter(|&&trained| trained).count() as u64;
        self.entries.write_all(bytemuck::bytes_of(&entry))?;
        self.ids.write_all(ids)?;
        self.trained.write_all(trained)
    }

    /// Also gives the files of the entries, the ids and the masks, for the cache to copy.
    pub fn finish(self) -> io::Result<(Dataset, [File; 3])> {
        let files = [self.entries.into_inner()?, self.ids.into_inner()?, self.trained.into_inner()?];
        // SAFETY: the files have no names and are only read from here on, so nothing changes them under the maps.
        let [entries, ids, trained] = files.each_ref().map(|file| unsafe { Mmap::map(file) });
        let facts = Facts { fingerprint: hex::encode(self.fingerprint.finalize()), ..self.facts };
        Ok((Dataset { entries: entries?, ids: ids?, trained: trained?, facts }, files))
    }
}
