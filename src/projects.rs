use std::io;

use anyhow::ensure;
use luthier_spec::wire::{NewProject, Project, ProjectChange};

use crate::connection::Connection;
use crate::terminal::{Format, time};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List all projects, which takes an admin key
    List,
    /// Show one project
    Show {
        /// Its id or name [default: the key's own]
        project: Option<String>,
    },
    /// Make a project. Give it a key with `keys create --project`
    Create {
        name: String,
        #[command(flatten)]
        grants: Grants,
    },
    /// Change what a project's jobs may read. What is not given stays as it is
    Update {
        /// Its id or name
        project: String,
        #[command(flatten)]
        grants: Grants,
        /// Remove all its roots
        #[arg(long, conflicts_with = "roots")]
        no_roots: bool,
        /// Remove its Hugging Face token
        #[arg(long, conflicts_with = "hub_token_stdin")]
        no_hub_token: bool,
    },
}

/// These read no variables, so that a server's own settings never become a project's by accident.
#[derive(clap::Args)]
struct Grants {
    /// A folder or bucket URL under which its jobs may name files. Repeat it to give the whole list
    #[arg(long = "root", value_name = "FOLDER|URL")]
    roots: Option<Vec<String>>,
    /// Read a Hugging Face token, for gated and private repositories, from standard input
    #[arg(long)]
    hub_token_stdin: bool,
}

impl Grants {
    fn hub_token(&self) -> anyhow::Result<Option<String>> {
        if !self.hub_token_stdin {
            return Ok(None);
        }
        let token = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(!token.trim().is_empty(), "Standard input holds no token.");
        Ok(Some(token.trim().into()))
    }
}

pub async fn run(Args { command, connection, format }: Args) -> anyhow::Result<()> {
    let client = connection.client()?;
    let projects = match command {
        Command::List => client.projects().await?,
        Command::Show { project: Some(project) } => vec![client.project(&project).await?],
        Command::Show { project: None } => vec![client.me().await?.project],
        Command::Create { name, grants } => {
            let project = NewProject { name, hub_token: grants.hub_token()?, roots: grants.roots.unwrap_or_default() };
            vec![client.create_project(&project).await?]
        }
        Command::Update { project, grants, no_roots, no_hub_token } => {
            let hub_token = grants.hub_token()?.or(no_hub_token.then(String::new));
            let change = ProjectChange { hub_token, roots: grants.roots.or(no_roots.then(Vec::new)) };
            vec![client.change_project(&project, &change).await?]
        }
    };
    format.print_all(projects, ["ID", "CREATED", "HUB TOKEN", "NAME", "ROOTS"], |project| {
        let Project { id, created_at, has_hub_token, name, roots, .. } = project;
        [[id, time(created_at), if has_hub_token { "set" } else { "none" }.into(), name, roots.join(", ")]]
    })
}
