//! A device, and who has its memory. Training comes first, and chats get what it leaves.

use std::sync::atomic::AtomicBool;

use luthier_engine::Device;
use luthier_spec::device::DeviceProfile;
use tokio::sync::watch;

use crate::devices;

/// A model that takes less than one part in this many of the host's memory is in no job's way.
const NEGLIGIBLE_SHARE: u64 = 16;

pub(super) struct Seat {
    pub device: Device,
    pub profile: DeviceProfile,
    /// Whether the pool may count on it for jobs.
    pub offered: AtomicBool,
    pub training: AtomicBool,
    /// True while a trainer is about to plan its memory. Each receiver is a chat model's.
    wanted: watch::Sender<bool>,
}

/// Keeps chat models off the device until it is dropped.
pub(super) struct Cleared<'a>(&'a Seat);

/// A chat model's leave to be on a device. Drop it once the memory is free again.
pub(super) struct Share(Option<watch::Receiver<bool>>);

impl Seat {
    pub async fn new(device: Device, offered: bool) -> anyhow::Result<Self> {
        let profile = devices::profile(device).await?;
        Ok(Self { device, profile, offered: offered.into(), training: false.into(), wanted: Default::default() })
    }

    /// Asks the chat models to leave, and waits until they have.
    pub async fn clear(&self) -> Cleared<'_> {
        self.wanted.send_replace(true);
        let cleared = Cleared(self);
        self.wanted.closed().await;
        cleared
    }

    /// `None` while a job is starting.
    pub fn share(&self, bytes: u64) -> Option<Share> {
        if self.device == Device::Cpu && bytes < self.profile.memory_bytes / NEGLIGIBLE_SHARE {
            return Some(Share(None));
        }
        let wanted = self.wanted.subscribe();
        let free = !*wanted.borrow();
        free.then_some(Share(Some(wanted)))
    }
}

impl Drop for Cleared<'_> {
    fn drop(&mut self) {
        self.0.wanted.send_replace(false);
    }
}

impl Share {
    /// Returns when a job wants the device.
    pub async fn withdrawn(&mut self) {
        match &mut self.0 {
            Some(wanted) => drop(wanted.wait_for(|&wanted| wanted).await),
            None => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_job_waits_for_large_models_to_leave_and_keeps_them_out_until_it_has_started() {
        let seat = Seat::new(Device::Cpu, true).await.unwrap();
        let half = seat.profile.memory_bytes / 2;
        let (mut large, mut small) = (seat.share(half).unwrap(), seat.share(1).unwrap());
        let mut clearing = Box::pin(seat.clear());
        assert!((&mut clearing).now_or_never().is_none());
        assert!(large.withdrawn().now_or_never().is_some() && small.withdrawn().now_or_never().is_none());
        drop(large);
        let cleared = clearing.await;
        assert!(seat.share(half).is_none() && seat.share(1).is_some());
        drop(cleared);
        assert!(seat.share(half).is_some());
    }
}
