//! Tokens and masks in mapped files, so that memory does not grow with the data.

pub mod cache;
mod summary;
mod writer;

use bytemuck::{Pod, Zeroable, cast_slice};
use luthier_spec::Finding;
use memmap2::Mmap;
use serde::{Deserialize, Serialize};

pub use writer::{DatasetWriter, Tokens};

/// `trained` is as long as `tokens`. Its first entry is false and its last is true.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sequence<'a> {
    /// The row that the sequence starts in, counted from 1 through all the files.
    pub row: u64,
    pub tokens: &'a [u32],
    pub trained: &'a [bool],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    row: u64,
    start: u64,
    len: u64,
    /// Of the tokens and the mask.
    hash: u64,
}

/// All that a dataset holds besides its sequences.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub rows: u64,
    pub pairs: bool,
    pub raw_text: bool,
    /// The added tokens in the conversations, ascending.
    pub template_tokens: Vec<u32>,
    pub warnings: Vec<Finding>,
    longest: usize,
    tokens: u64,
    trained_tokens: u64,
    fingerprint: String,
}

/// At least one item, in file order. An item is a sequence, or under DPO a pair of them.
#[derive(Debug)]
pub struct Dataset {
    entries: Mmap,
    ids: Mmap,
    trained: Mmap,
    pub(crate) facts: Facts,
}

impl Dataset {
    /// The number of items.
    pub fn len(&self) -> usize {
        self.entries().len() / self.sides()
    }

    pub fn is_empty(&self) -> bool {
        self.entries().is_empty()
    }

    pub fn is_pairs(&self) -> bool {
        self.facts.pairs
    }

    /// Whether no row is a conversation or a list of tokens.
    pub fn is_raw_text(&self) -> bool {
        self.facts.raw_text
    }

    pub fn sequence(&self, index: usize) -> Sequence<'_> {
        assert!(!self.is_pairs(), "the items are pairs");
        self.at(&self.entries()[index])
    }

    /// The chosen and the rejected answer, each after the prompt.
    pub fn pair(&self, index: usize) -> [Sequence<'_>; 2] {
        assert!(self.is_pairs(), "the items are single sequences");
        [0, 1].map(|side| self.at(&self.entries()[2 * index + side]))
    }

    /// An item's one or two sequences.
    pub fn item(&self, index: usize) -> impl Iterator<Item = Sequence<'_>> {
        self.entries()[index * self.sides()..][..self.sides()].iter().map(|entry| self.at(entry))
    }

    /// An item's sequences, with `chosen` or `rejected` for those of a pair.
    pub fn sides_of(&self, index: usize) -> impl Iterator<Item = (Option<&'static str>, Sequence<'_>)> {
        ["chosen", "rejected"].map(|side| self.is_pairs().then_some(side)).into_iter().zip(self.item(index))
    }

    /// The longest sequence's length.
    pub fn longest(&self) -> usize {
        self.facts.longest
    }

    /// A pair's prompt counts twice.
    pub fn tokens(&self) -> u64 {
        self.facts.tokens
    }

    pub fn trained_tokens(&self) -> u64 {
        self.facts.trained_tokens
    }

    pub fn warnings(&self) -> &[Finding] {
        &self.facts.warnings
    }

    /// A SHA-256 over every sequence's tokens and mask, in order. File names and formats do not enter it.
    pub fn fingerprint(&self) -> String {
        self.facts.fingerprint.clone()
    }

    /// A warning if this validation set repeats items of `training`.
    pub fn overlap_with(&self, training: &Dataset) -> Option<Finding> {
        let seen = training.sorted_hashes();
        let mut repeats = self.hashes().filter(|(_, hash)| seen.binary_search(hash).is_ok());
        let (first, _) = repeats.next()?;
        let count = repeats.count() + 1;
        let message = format!("{count} of {} validation rows are also trained on, row {first} first", self.len());
        let remedy = "Remove them from one of the files: they make the validation loss look better than it is.";
        Some(Finding::warning("validation_overlap", message, remedy).param("validation_file"))
    }

    pub(crate) fn duplicates(&self) -> Option<Finding> {
        let sorted = self.sorted_hashes();
        let count = sorted.windows(2).filter(|pair| pair[0] == pair[1]).count();
        if count == 0 {
            return None;
        }
        let is_repeated = |hash: &u64| sorted.get(sorted.partition_point(|other| other < hash) + 1) == Some(hash);
        let (first, hash) = self.hashes().find(|(_, hash)| is_repeated(hash))?;
        let (second, _) = self.hashes().filter(|other| other.1 == hash).nth(1)?;
        let message =
            format!("{count} of {} rows repeat an earlier row exactly, as row {second} does row {first}", self.len());
        Some(Finding::warning("duplicate_rows", message, "Remove them, unless they should count twice."))
    }

    /// Each item's row and hash.
    fn hashes(&self) -> impl Iterator<Item = (u64, u64)> {
        let hash = |item: &[Entry]| item.iter().fold(0, |hash: u64, entry| hash.rotate_left(1) ^ entry.hash);
        self.entries().chunks(self.sides()).map(move |item| (item[0].row, hash(item)))
    }

    fn sorted_hashes(&self) -> Vec<u64> {
        let mut hashes: Vec<u64> = self.hashes().map(|(_, hash)| hash).collect();
        hashes.sort_unstable();
        hashes
    }

    fn sides(&self) -> usize {
        1 + usize::from(self.is_pairs())
    }

    fn at(&self, entry: &Entry) -> Sequence<'_> {
        let range = entry.start as usize..(entry.start + entry.len) as usize;
        Sequence {
            row: entry.row,
            tokens: &cast_slice(&self.ids)[range.clone()],
            trained: bytemuck::checked::cast_slice(&self.trained[range]),
        }
    }

    fn entries(&self) -> &[Entry] {
        cast_slice(&self.entries)
    }
}
