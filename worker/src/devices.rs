//! Which devices get jobs. Drivers are loaded in child processes only, so a broken one cannot end a worker.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::join_all;
use luthier_engine::Device;
use luthier_spec::device::DeviceProfile;

use crate::child::{self, Task};

/// Long enough to compile every kernel on a slow host.
const TEST_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub enum DeviceChoice {
    /// Every GPU, or the CPU if the machine has none.
    Auto,
    Only(Device),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            _ => text.parse().map(Self::Only).map_err(|_| "a device is auto, cpu or cuda:N".into()),
        }
    }
}

/// The chosen devices that pass their test: at least one. The CPU never stands in for a GPU that fails.
pub async fn usable(choice: DeviceChoice) -> anyhow::Result<Vec<Device>> {
    let chosen: Vec<Device> = match choice {
        DeviceChoice::Auto => child::run(&Task::DetectDevices, TEST_TIMEOUT)
            .await
            .context("The GPUs cannot be listed; to train on the CPU instead, pass --device cpu")?,
        DeviceChoice::Only(device) => vec![device],
    };
    let passed = join_all(chosen.iter().map(|&device| passes_test(device))).await;
    let usable: Vec<Device> = chosen.into_iter().zip(passed).filter_map(|(device, ok)| ok.then_some(device)).collect();
    if usable.is_empty() {
        bail!(
            "No GPU passed its self-test. Run `luthier doctor` for details, or pass --device cpu to train on the CPU."
        );
    }
    Ok(usable)
}

/// Has a GPU repeat a small training step of the CPU's, and logs the verdict.
pub(crate) async fn passes_test(device: Device) -> bool {
    if device == Device::Cpu {
        return true;
    }
    child::run::<String>(&Task::SelfTest(device), TEST_TIMEOUT)
        .await
        .inspect(|name| tracing::info!("{device} ({name}) passed its self-test"))
        .inspect_err(|error| tracing::error!("{device} failed its self-test and gets no jobs: {error}"))
        .is_ok()
}

pub(crate) async fn profile(device: Device) -> anyhow::Result<DeviceProfile> {
    let profile = match device {
        Device::Cpu => device.profile().map_err(child::Failure::from),
        Device::Cuda(_) => child::run(&Task::Profile(device), TEST_TIMEOUT).await,
    };
    profile.with_context(|| format!("The memory and speed of {device} cannot be read"))
}
