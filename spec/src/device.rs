//! What a device offers and what a job needs, in terms that can be compared without either at hand.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Precision;
use crate::settings::display_as_serialized;

/// Devices of one class run the same precisions, and need the same memory for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DeviceClass {
    Cpu,
    /// A processor with bf16 products.
    CpuBf16,
    /// Turing: no bf16.
    Sm75,
    /// Ampere: no FP8.
    Sm80,
    /// Ada and later.
    Sm89,
}

display_as_serialized!(DeviceClass);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DeviceProfile {
    /// `cpu` or `cuda:N`.
    pub device: String,
    /// The processor or card, in words.
    pub name: String,
    pub class: DeviceClass,
    /// What a job can have of the idle device.
    pub memory_bytes: u64,
    /// The arithmetic rate to expect at the device's default precision.
    pub flops: f64,
}

/// The least memory with which a job trains, for each class of device that has its precision.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Needs(pub BTreeMap<DeviceClass, u64>);

impl Needs {
    pub fn met_by(&self, device: &DeviceProfile) -> bool {
        self.0.get(&device.class).is_some_and(|&bytes| bytes <= device.memory_bytes)
    }
}

/// What to expect of a job on one device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Estimate {
    /// The processor or card, in words.
    pub device: String,
    pub precision: Precision,
    pub memory_bytes: u64,
    pub device_memory_bytes: u64,
    /// Calculated from the job's arithmetic, not measured.
    pub seconds: f64,
}
