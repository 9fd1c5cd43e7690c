use indicatif::HumanBytes;
use luthier_spec::wire::{Worker, WorkerDevice};

use crate::connection::Connection;
use crate::terminal::{Format, time};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

pub async fn run(Args { connection, format }: Args) -> anyhow::Result<()> {
    let workers = connection.client()?.workers().await?;
    if workers.is_empty() {
        eprintln!("No worker is in the pool, so jobs wait. Start one with `luthier worker`.");
    }
    let header = ["WORKER", "LAST SEEN", "DEVICE", "KIND", "MEMORY", "DOING"];
    format.print_all(workers, header, |Worker { name, devices, last_seen_at, .. }| {
        let describe = |WorkerDevice { profile, busy, job_id }| {
            let doing = job_id.unwrap_or_else(|| if busy { "another project's job" } else { "idle" }.into());
            [profile.device, profile.name, HumanBytes(profile.memory_bytes).to_string(), doing]
        };
        // A worker that does not train offers no device.
        let none = devices.is_empty().then(|| ["none", "", "", "no training"].map(String::from));
        let rows = devices.into_iter().map(describe).chain(none);
        rows.map(move |[device, kind, memory, doing]| [name.clone(), time(last_seen_at), device, kind, memory, doing])
    })
}
