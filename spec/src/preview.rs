//! What preflight tells of a job before it trains.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::device::Estimate;
use crate::{Finding, JobSpec, Severity};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    /// Errors first, then grouped by code. The job would be accepted if none is an error.
    pub findings: Vec<Finding>,
    /// With every value resolved. This and all below may be missing after an error.
    pub spec: Option<JobSpec>,
    pub training: Option<DataSummary>,
    pub validation: Option<DataSummary>,
    pub total_steps: Option<u64>,
    pub trainable_parameters: Option<u64>,
    /// On the fastest device that the job fits.
    pub estimate: Option<Estimate>,
    /// Given even after an error, if the training file can be read.
    pub first_rows: Option<FirstRows>,
}

impl Preview {
    pub fn errors(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.severity == Severity::Error)
    }

    /// Puts errors first, and findings of one code together where the first of them stood.
    pub fn group_findings(&mut self) {
        let codes: Vec<String> = self.findings.iter().map(|finding| finding.code.clone()).collect();
        let first = |finding: &Finding| codes.iter().position(|code| *code == finding.code);
        self.findings.sort_by_key(|finding| (finding.severity != Severity::Error, first(finding)));
    }
}

/// The start of the training file as a table. A list or an object is shown as JSON, and long cells are shortened.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FirstRows {
    /// As the file spells them.
    pub columns: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct DataSummary {
    pub rows: u64,
    /// Rows after splitting, joining and dropping. A preference pair is two.
    pub sequences: u64,
    pub tokens: u64,
    pub trained_tokens: u64,
    pub longest: u64,
    pub histogram: Vec<LengthBucket>,
    pub samples: Vec<SampleRow>,
}

/// The sequences of `from..=to` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LengthBucket {
    pub from: u64,
    pub to: u64,
    pub sequences: u64,
}

/// A sequence as the model reads it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SampleRow {
    pub row: u64,
    /// `chosen` or `rejected`, in a preference pair.
    pub side: Option<String>,
    pub spans: Vec<TextSpan>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TextSpan {
    pub text: String,
    pub trained: bool,
}
