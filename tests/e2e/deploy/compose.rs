//! docker-compose.yml without containers. Each service gets a loopback address for its network, and folders for its
//! volumes; its command, environment and health check are the file's own.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::{env, iter};

use nix::sys::signal::Signal;
use nix::unistd::{User, geteuid};
use serde::Deserialize;
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::process::{Process, Run, finish, has_ended};
use crate::support::workspace::{BINARY, Workspace};
use crate::support::{eventually, repository, tools};

#[derive(Deserialize)]
struct Config {
    services: BTreeMap<String, Service>,
}

#[derive(Deserialize)]
struct Service {
    entrypoint: Option<Vec<String>>,
    command: Option<Vec<String>>,
    #[serde(default)]
    environment: BTreeMap<String, Option<String>>,
    volumes: Vec<Mount>,
    healthcheck: Option<HealthCheck>,
}

#[derive(Deserialize)]
struct Mount {
    source: String,
    target: String,
}

#[derive(Deserialize)]
struct HealthCheck {
    test: Vec<String>,
}

pub struct Compose<'a> {
    workspace: &'a Workspace,
    services: BTreeMap<String, Service>,
    volumes: TempDir,
}

/// Gets its signal when dropped. After any but SIGKILL, SeaweedFS lingers for ten seconds.
pub struct Container(Process, Signal);

impl Drop for Container {
    fn drop(&mut self) {
        self.0.signal(self.1);
    }
}

impl<'a> Compose<'a> {
    pub async fn read(workspace: &'a Workspace) -> Option<Self> {
        tools::program("weed")?;
        let mut config = workspace.command(tools::program("docker-compose")?);
        config.arg("--file").arg(repository("docker-compose.yml"));
        let printed = config.args(["--profile", "gpu", "config", "--format", "json"]).succeeds().await;
        let Config { services } = serde_json::from_str(&printed.stdout).unwrap();
        let volumes = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        for mount in services.values().flat_map(|service| &service.volumes) {
            fs::create_dir_all(volumes.path().join(&mount.source)).unwrap();
        }
        Some(Self { workspace, services, volumes })
    }

    pub fn volume(&self, name: &str) -> PathBuf {
        self.volumes.path().join(name)
    }

    /// The process id keeps test runs on one machine apart.
    pub fn address(&self, service: &str, replica: usize) -> String {
        let [.., high, low] = std::process::id().to_be_bytes();
        let index = self.services.keys().position(|name| name == service).unwrap();
        format!("127.{}.{low}.{}", high | 1, 10 * index + replica + 1)
    }

    /// A text of the compose file, with this machine's places for the container's.
    fn localize(&self, text: &str, service: &str, replica: usize) -> String {
        let own = self.address(service, replica);
        let mut text = text.replace("$$", "$").replace("127.0.0.1", &own).replace("0.0.0.0", &own);
        for (before, host) in [("@", "postgres"), ("//", "storage")] {
            text = text.replace(&format!("{before}{host}:"), &format!("{before}{}:", self.address(host, 0)));
        }
        for mount in &self.services[service].volumes {
            text = text.replace(&mount.target, self.volume(&mount.source).to_str().unwrap());
        }
        text
    }

    fn inside(&self, service: &str, replica: usize, words: impl IntoIterator<Item = impl AsRef<str>>) -> Command {
        let mut words = words.into_iter().map(|word| self.localize(word.as_ref(), service, replica));
        let mut command = self.workspace.command(words.next().unwrap());
        command.args(words).current_dir(self.volumes.path()).env("PATH", programs());
        for (name, value) in &self.services[service].environment {
            if let Some(value) = value {
                command.env(name, self.localize(value, service, replica));
            }
        }
        if service == "postgres" {
            command.env("PGDATA", self.volume("postgres"));
            if let Some(user) = unprivileged_user() {
                command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
            }
        }
        command
    }

    pub fn command(&self, service: &str, replica: usize) -> Command {
        let Service { entrypoint, command, .. } = &self.services[service];
        self.inside(service, replica, entrypoint.iter().chain(command).flatten())
    }

    /// What Postgres's image does with its variables on a first start, with a password asked of every address.
    pub async fn initialize_postgres(&self) {
        if let Some(user) = unprivileged_user() {
            chown(self.volume("postgres"), Some(user.uid.as_raw()), None).unwrap();
        }
        let script = r#"
            initdb --no-sync --username="$POSTGRES_USER" --pwfile="$POSTGRES_PASSWORD_FILE" --auth=scram-sha-256
            echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
            echo "unix_socket_directories = ''" >> "$PGDATA/postgresql.conf"
            echo "host all all 127.0.0.0/8 scram-sha-256" >> "$PGDATA/pg_hba.conf"
        "#;
        self.inside("postgres", 0, ["sh", "-ec", script]).succeeds().await;
    }

    /// Starts a service, and waits for its health check to pass.
    pub async fn up(&self, service: &str, replica: usize) -> Container {
        let log = self.workspace.path(&format!("{service}-{replica}.log"));
        let process = self.command(service, replica).stderr(File::create(&log).unwrap()).start();
        let (kind, words) = self.services[service].healthcheck.as_ref().unwrap().test.split_first().unwrap();
        let shell = if kind == "CMD-SHELL" { &["sh", "-c"][..] } else { &[] };
        eventually(&format!("{service} is healthy"), async || {
            assert!(!has_ended(process.pid()), "{service} ended:\n{}", fs::read_to_string(&log).unwrap());
            let mut check =
                self.inside(service, replica, shell.iter().copied().chain(words.iter().map(String::as_str)));
            finish(&mut check).await.0.success().then_some(())
        })
        .await;
        Container(process, if service == "storage" { Signal::SIGKILL } else { Signal::SIGINT })
    }
}

/// `PATH`, with the binary under test, and Postgres where Debian keeps it.
fn programs() -> std::ffi::OsString {
    let postgres =
        fs::read_dir("/usr/lib/postgresql").into_iter().flatten().map(|entry| entry.unwrap().path().join("bin"));
    let path = env::var_os("PATH").unwrap();
    let folders =
        iter::once(Path::new(BINARY).parent().unwrap().to_owned()).chain(postgres).chain(env::split_paths(&path));
    env::join_paths(folders).unwrap()
}

/// Postgres refuses to run as root.
fn unprivileged_user() -> Option<User> {
    geteuid().is_root().then(|| User::from_name("nobody").unwrap().unwrap())
}
