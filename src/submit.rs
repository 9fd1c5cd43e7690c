use std::path::PathBuf;

use anyhow::bail;
use clap::builder::FalseyValueParser;
use luthier_worker::local::SpecFile;

use crate::connection::Connection;
use crate::follow::follow;
use crate::progress;
use crate::signals::{self, Interrupted};
use crate::terminal::{Format, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// The job, as a YAML or JSON file
    spec: PathBuf,
    /// Show the job's progress, and print the download link at its end
    #[arg(long, short, env = "LUTHIER_FOLLOW", value_parser = FalseyValueParser::new())]
    follow: bool,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let file = SpecFile::read(&args.spec)?;
    let client = args.connection.client()?;
    let mut uploaded = Vec::new();
    let spec = file.for_server(async |local| {
        eprintln!("Uploading {}", luthier_spec::printable(&local.name));
        let id = client.upload_showing(&local.path, &local.name, progress::bytes()).await?.id;
        uploaded.push(id.clone());
        Ok(id)
    });
    let job = match async { anyhow::Ok(client.create_job(&spec.await?).await?) }.await {
        Ok(job) => job,
        Err(error) => {
            // The server keeps a deleted file for any job that has it, so this is safe even if only the reply was lost.
            for id in uploaded {
                client.delete_file(&id).await.ok();
            }
            return Err(error);
        }
    };
    if !args.follow {
        return args.format.print(&job, &job.id);
    }
    if args.format.json {
        print_json(&job)?;
    } else {
        eprintln!("Submitted {}", job.id);
    }
    let interrupted = signals::shutdown()?;
    interrupted.run_until_cancelled(follow(&client, &job.id, args.format)).await.unwrap_or_else(|| {
        bail!(Interrupted(format!("The job goes on. To follow it again: luthier jobs logs {} --follow", job.id)))
    })
}
