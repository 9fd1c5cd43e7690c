//! Collects findings, so that one fault in a million rows is told once.

use luthier_spec::{Finding, Severity};

const MAX_GROUPS: usize = 50;
const MAX_PLACES: usize = 5;
const MAX_QUOTED_CHARS: usize = 60;
const MAX_SHOWN_CHARS: usize = 2000;

#[derive(Default)]
pub struct Report {
    groups: Vec<Group>,
}

struct Group {
    first: Finding,
    more: u64,
    places: Vec<String>,
}

impl Report {
    /// Findings with the same code and remedy form a group. Past `MAX_GROUPS`, the code alone decides.
    pub fn add(&mut self, finding: Finding) {
        let full = self.groups.len() >= MAX_GROUPS;
        let alike = |first: &Finding| {
            first.code == finding.code && first.severity == finding.severity && (full || first.remedy == finding.remedy)
        };
        let Some(group) = self.groups.iter_mut().find(|group| alike(&group.first)) else {
            self.groups.push(Group { first: finding, more: 0, places: Vec::new() });
            return;
        };
        group.more += 1;
        if group.places.len() < MAX_PLACES {
            group.places.extend(match (&finding.file, finding.line) {
                (file, Some(line)) if *file == group.first.file => Some(format!("line {line}")),
                (Some(file), Some(line)) => Some(format!("{} line {line}", quote(file))),
                (file, _) => file.as_deref().map(quote),
            });
        }
    }

    pub fn has_errors(&self) -> bool {
        self.groups.iter().any(|group| group.first.severity == Severity::Error)
    }

    /// One finding a group, errors first.
    pub fn finish(self) -> Vec<Finding> {
        let mut findings: Vec<Finding> = self.groups.into_iter().map(Group::finish).collect();
        findings.sort_by_key(|finding| finding.severity != Severity::Error);
        offer_one_paste(&mut findings);
        findings
    }
}

/// A spec has one `data:` key, so where several errors each offer settings for it, the first also offers them joined.
fn offer_one_paste(findings: &mut [Finding]) {
    let errors = findings.iter().filter(|finding| finding.severity == Severity::Error);
    let mut settings: Vec<&str> =
        errors.filter_map(|error| Some(error.remedy.split_once("`data: {")?.1.split_once("}`")?.0)).collect();
    let name = |setting: &str| setting.split(':').next().map(str::to_owned);
    settings.sort_by_key(|setting| name(setting));
    settings.dedup_by_key(|setting| name(setting));
    if settings.len() > 1 {
        let joined = format!(" For these findings together: `data: {{{}}}`.", settings.join(", "));
        findings[0].remedy += &joined;
    }
}

impl Group {
    fn finish(mut self) -> Finding {
        if self.more > 0 {
            let rest = if self.more > self.places.len() as u64 { ", ..." } else { "" };
            self.first.message += &format!(" ({} in all; also {}{rest})", self.more + 1, self.places.join(", "));
        }
        self.first
    }
}

/// A user's text inside a message: short, and with control characters escaped.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

/// A user's text in a preview: a long one loses its middle.
pub fn shorten(text: &str) -> String {
    let count = text.chars().count();
    if count <= MAX_SHOWN_CHARS {
        return text.to_owned();
    }
    let (head, tail) = (text.chars().take(MAX_SHOWN_CHARS / 2), text.chars().skip(count - MAX_SHOWN_CHARS / 2));
    head.chain(format!(" […{} characters…] ", count - MAX_SHOWN_CHARS).chars()).chain(tail).collect()
}

pub fn quote_all<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    texts.into_iter().take(30).map(quote).collect::<Vec<_>>().join(", ")
}

/// A fault in one row, which the spec may choose to skip.
pub fn invalid_row(code: &str, message: impl Into<String>, remedy: &str) -> Finding {
    Finding::error(code, message, format!("{remedy}, or leave such rows out with `data: {{invalid_rows: skip}}`."))
}
