use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use luthier_client::Client;
use luthier_engine::Error;
use luthier_engine::export::{self, Staging};
use luthier_spec::export::{Export, ExportFormat, ExportRequest};
use luthier_spec::printable;
use luthier_spec::wire::Checkpoint;
use serde_json::json;

use crate::progress;
use crate::source::{Found, Source};
use crate::terminal::Format;

const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// PEFT's adapter; a model for transformers and vLLM, in f32 or bf16; or GGUF with an Ollama Modelfile
    #[arg(long = "format", short = 'f', env = "LUTHIER_FORMAT", value_name = "FORMAT", default_value = "merged", value_parser = formats())]
    kind: ExportFormat,
    /// The folder to write, which must be new or empty
    #[arg(long, short, env = "LUTHIER_OUTPUT", value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    format: Format,
}

fn formats() -> impl TypedValueParser<Value = ExportFormat> {
    // clap keeps its names for as long as the program runs.
    let names = ExportFormat::ALL.map(|format| &*format.to_string().leak());
    PossibleValuesParser::new(names).try_map(|name| name.parse::<ExportFormat>())
}

pub async fn run(Args { source, kind, output, format }: Args) -> anyhow::Result<()> {
    match source.find().await? {
        Found::Local(local) => {
            // Both can refuse, and the weights may take an hour to come.
            export::check(&local.model_dir, kind)?;
            drop(Staging::open(&output)?);
            if kind != ExportFormat::Adapter {
                local.fetch_weights().await?;
            }
            let job = export::Export {
                model_dir: local.model_dir,
                adapter_dir: local.adapter_dir,
                format: kind,
                output: output.clone(),
            };
            let show = progress::bytes();
            let exported = export::export(&job, &mut |written, total| show(written, Some(total)));
            exported.map_err(|error| match error {
                Error::Io(error) => anyhow!("The export cannot be written to {}: {error}", output.display()),
                other => other.into(),
            })?;
        }
        Found::Remote(client, checkpoint) => fetch(&client, &checkpoint, kind, &output).await?,
    }
    format.print(&json!({"format": kind, "path": output}), output.display())?;
    if matches!(kind, ExportFormat::GgufF16 | ExportFormat::GgufQ8_0) && !format.json {
        eprintln!(
            "To run it in Ollama: ollama create NAME -f {}",
            printable(&output.join("Modelfile").display().to_string())
        );
    }
    Ok(())
}

async fn fetch(client: &Client, checkpoint: &Checkpoint, format: ExportFormat, output: &Path) -> anyhow::Result<()> {
    let staging = Staging::open(output)?;
    let (job, request) =
        (&checkpoint.fine_tuning_job_id, ExportRequest { format, checkpoint: Some(checkpoint.id.clone()) });
    let (mut export, mut told) = (client.create_export(job, &request).await?, None);
    let spinner = progress::spinner("A worker is making the export");
    let url = loop {
        let Export { id, error, download_url, waiting_for, .. } = export;
        match (error, download_url) {
            (Some(error), _) => bail!("The export has failed.\n{}", error.message),
            (None, Some(url)) => break url,
            (None, None) => tokio::time::sleep(POLL).await,
        }
        waiting_for
            .iter()
            .filter(|_| waiting_for != told)
            .for_each(|reason| spinner.suspend(|| eprintln!("{}", printable(reason))));
        (export, told) = (client.export(job, &id).await?, waiting_for);
    };
    drop(spinner);

    let archive = staging.path().join("export.zip");
    client.download(&url, &archive, progress::bytes()).await?;
    let _spinner = progress::spinner("Unpacking");
    staging.unpack(&archive).with_context(|| format!("The export cannot be unpacked into {}", output.display()))?;
    Ok(staging.commit()?)
}
