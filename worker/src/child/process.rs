//! The child's side.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, thread};

use luthier_engine::export::{self, Export};
use luthier_engine::{Device, Job, TrainOptions};
use luthier_spec::device::DeviceProfile;
use nix::sys::signal::{self, SigSet, Signal};
use serde::Serialize;

use super::{Checked, Failure, Message, Order, Task, Training, chat};
use crate::trainer;

const ALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// Runs the task that arrives on standard input. Call it before the process has started any thread.
pub fn main() -> anyhow::Result<()> {
    // Terminals and service managers signal every process of the group. Only the parent decides what that means.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]).thread_block()?;
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let task = serde_json::from_str(&line)?;
    if !matches!(task, Task::Train(_)) {
        // If memory runs out, Linux then kills this process rather than a trainer or a server.
        fs::write("/proc/self/oom_score_adj", "1000").ok();
    }
    let (sender, orders) = mpsc::channel();
    thread::spawn(move || {
        for order in io::stdin().lines().map_while(|line| serde_json::from_str::<Order>(&line.ok()?).ok()) {
            sender.send(order).ok();
        }
        // Unlike `exit`, this runs no driver's exit handlers, which could wait for a kernel that never ends.
        signal::raise(Signal::SIGKILL)
    });
    match task {
        Task::DetectDevices => end(Device::detect().map_err(Failure::from)),
        Task::SelfTest(device) => end(device.self_test().map_err(Failure::from)),
        Task::Profile(device) => end(device.profile().map_err(Failure::from)),
        Task::Preflight { job, devices } => end(Ok(preflight(*job, &devices))),
        Task::Train(training) => end(train(*training, &orders)),
        Task::Export(request) => end(export(&request)),
        Task::Chat(hosting) => end(chat::host(&hosting, &orders)),
    }
    Ok(())
}

fn preflight(job: Job, devices: &[DeviceProfile]) -> Checked {
    let (preview, prepared) = luthier_engine::preview(job, devices);
    Checked { preview, needs: prepared.map(|prepared| prepared.needs()) }
}

fn export(request: &Export) -> Result<(), Failure> {
    let mut alive = signs_of_life();
    Ok(export::export(request, &mut |_, _| alive())?)
}

/// Can be called at any rate.
fn signs_of_life() -> impl FnMut() {
    let mut last = Instant::now();
    move || {
        if last.elapsed() >= ALIVE_INTERVAL {
            last = Instant::now();
            send::<()>(&Message::Alive);
        }
    }
}

fn train(training: Training, orders: &Receiver<Order>) -> Result<bool, Failure> {
    let Training { job, device, resume, checkpoints, tokenizer } = training;
    let prepared = luthier_engine::preflight(job)?;
    let (mut alive, mut stopped) = (signs_of_life(), false);
    let should_stop = || {
        alive();
        stopped |= matches!(orders.try_recv(), Ok(Order::Stop));
        stopped
    };
    let options = TrainOptions { device, resume, profile: false, memory_limit: None };
    let report = |report| send::<()>(&Message::Report(report));
    let mut unexported = Some(tokenizer);
    let saved = |saved| {
        if let Some(folder) = unexported.take() {
            trainer::create_empty(&folder)?;
            prepared.encoder.chat().save(&folder)?;
        }
        send::<()>(&Message::Saved(saved));
        Ok(())
    };
    Ok(trainer::train(&prepared, &options, &checkpoints, should_stop, report, saved)?.finished)
}

fn end<T: Serialize>(result: Result<T, Failure>) {
    send(&Message::Ended(result));
}

/// A write fails only if the parent is gone, which the thread that reads the input deals with.
pub(super) fn send<T: Serialize>(message: &Message<T>) {
    writeln!(io::stdout().lock(), "{}", serde_json::to_string(message).expect("messages are plain data")).ok();
}
