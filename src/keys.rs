use luthier_spec::wire::NewApiKey;

use crate::connection::Connection;
use crate::terminal::{Format, time};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Another project's id or name, which takes an admin key [default: the key's own]
    #[arg(long, env = "LUTHIER_PROJECT", global = true)]
    project: Option<String>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List a project's keys
    List,
    /// Make a key and print it. It is never shown again
    Create {
        /// What it is for
        name: String,
        /// Let it manage projects and all their keys
        #[arg(long)]
        admin: bool,
    },
    /// Revoke a key at once
    #[command(visible_alias = "revoke")]
    Delete { id: String },
}

pub async fn run(Args { command, project, connection, format }: Args) -> anyhow::Result<()> {
    let client = connection.client()?;
    match command {
        Command::List => {
            let header = ["ID", "KEY", "ROLE", "CREATED", "LAST USED", "NAME"];
            format.print_all(client.keys(project.as_deref()).await?, header, |key| {
                let (role, used) =
                    (if key.admin { "admin" } else { "member" }, key.last_used_at.map_or("never".into(), time));
                [[key.id, key.redacted_value.unwrap_or_default(), role.into(), time(key.created_at), used, key.name]]
            })
        }
        Command::Create { name, admin } => {
            let key = client.create_key(&NewApiKey { name, project, admin }).await?;
            eprintln!("Created {}. Keep the key now: it cannot be shown again.", key.id);
            format.print(&key, key.secret.as_deref().unwrap_or_default())
        }
        Command::Delete { id } => format.print(&client.delete_key(&id).await?, format_args!("{id}  deleted")),
    }
}
