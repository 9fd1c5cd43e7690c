//! Files to a dataset, by way of the cache.

use std::fs::File;
use std::io;
use std::path::Path;

use luthier_spec::{Finding, Findings};

use super::{Encoded, Encoder, Kind};
use crate::dataset::{Dataset, DatasetWriter, cache};
use crate::length::{Blocks, CUT_OFF};
use crate::read::InputFile;
use crate::scan::{Scan, Scanned};

struct Made {
    dataset: Dataset,
    files: [File; 3],
    /// Whether a row passed the length limit.
    overlong: bool,
}

impl Encoder {
    /// Reads every row, unless the folder `cache` holds the outcome. `progress` is told how many have been read.
    /// A failure holds all that was found, grouped, errors first.
    pub fn encode(
        &self,
        files: &[InputFile],
        cache: Option<&Path>,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Dataset, Findings> {
        let key = || cache::key(&self.settings, files).ok();
        let Some((folder, any_limit)) = cache.and_then(|folder| Some((folder, key()?))) else {
            return Ok(self.make(files, progress)?.dataset);
        };
        // Accepting a job sets max_seq_len to its longest row. A limit that no row passes is therefore not in the key.
        let this_limit = format!("{any_limit}-{}", self.length.limit);
        let fits = |dataset: &Dataset| dataset.longest() <= self.length.limit;
        let found = cache::load(folder, &any_limit).ok().filter(fits);
        if let Some(dataset) = found.or_else(|| cache::load(folder, &this_limit).ok()) {
            return Ok(dataset);
        }
        let made = self.make(files, progress)?;
        // A file may have changed while it was read. A cache that cannot be written costs only time.
        if key().as_ref() == Some(&any_limit) {
            cache::store(folder, if made.overlong { &this_limit } else { &any_limit }, &made.dataset, made.files).ok();
        }
        Ok(made.dataset)
    }

    fn make(&self, files: &[InputFile], progress: &mut dyn FnMut(u64)) -> Result<Made, Findings> {
        let mut writer = DatasetWriter::new().map_err(cannot_store)?;
        let mut blocks = self.length.block.map(Blocks::new);
        let (mut raw_text, mut overlong) = (true, false);
        let mut in_conversations = vec![false; self.chat.tokenizer.added_ids().max().map_or(0, |id| id as usize + 1)];
        let mut keep = |row, encoded: Encoded| {
            raw_text &= encoded.kind == Kind::Text;
            overlong |= encoded.overlong;
            for tokens in &encoded.sequences {
                if encoded.kind == Kind::Conversation {
                    for &id in &tokens.ids {
                        if let Some(seen) = in_conversations.get_mut(id as usize) {
                            *seen = true;
                        }
                    }
                }
                let stored = match &mut blocks {
                    Some(blocks) => {
                        blocks.push(row, &tokens.ids).iter().try_for_each(|(at, all)| writer.push(*at, all))
                    }
                    None => writer.push(row, tokens),
                };
                stored.map_err(cannot_store)?;
            }
            Ok(())
        };
        let scan = Scan {
            shapes: &self.shapes,
            invalid_rows: self.invalid_rows,
            convert: &|row, notes| self.encode_row(row, notes),
            keep: &mut keep,
            progress,
        };
        let Scanned { mut report, rows } = scan.run(files);
        if let Some((row, tokens)) = blocks.and_then(|mut blocks| blocks.finish()) {
            writer.push(row, &tokens).map_err(cannot_store)?;
        }
        if writer.is_empty() && !report.has_errors() {
            let finding = Finding::error("no_rows", "The data has no row to train on", "Add at least one valid row.");
            report.add(about_all(files, finding));
        }
        if report.has_errors() {
            return Err(Findings(report.finish()));
        }

        let (mut dataset, parts) = writer.finish().map_err(cannot_store)?;
        let facts = &mut dataset.facts;
        (facts.rows, facts.pairs, facts.raw_text) = (rows, self.shapes.pairs, raw_text);
        facts.template_tokens = self.chat.tokenizer.added_ids().filter(|&id| in_conversations[id as usize]).collect();
        facts.template_tokens.sort_unstable();
        let duplicates = dataset.duplicates().map(|finding| about_all(files, finding));
        dataset.facts.warnings = report.finish().into_iter().chain(duplicates).collect();
        overlong |= dataset.warnings().iter().any(|skipped| skipped.code == CUT_OFF);
        Ok(Made { dataset, files: parts, overlong })
    }
}

fn about_all(files: &[InputFile], finding: Finding) -> Finding {
    match files {
        [file] => finding.file(&file.name),
        _ => finding,
    }
}

fn cannot_store(error: io::Error) -> Finding {
    let message = format!("The tokens cannot be written to the temporary folder: {error}");
    Finding::error("temporary_folder", message, "Free some space there, or point TMPDIR at a larger disk.")
}
