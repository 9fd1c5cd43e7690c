//! How the client commands find the service and their key.

use anyhow::{Context, ensure};
use luthier_client::Client;
use luthier_server::API_KEY_FILE;
use url::{Host, Url, form_urlencoded};

use crate::data_dir::DataDir;
use crate::serve::DEFAULT_ADDRESS;

#[derive(clap::Args)]
pub struct Connection {
    /// The service [default: the one that uses the data folder, else http://127.0.0.1:8080]
    #[arg(long, env = "LUTHIER_URL", global = true)]
    url: Option<Url>,
    /// The API key [default, for a service on this machine: the one in the data folder]
    #[arg(long, env = "LUTHIER_API_KEY", value_name = "KEY", global = true, hide_env_values = true)]
    api_key: Option<String>,
    #[command(flatten)]
    data_dir: DataDir,
}

impl Connection {
    pub fn client(&self) -> anyhow::Result<Client> {
        let (url, key) = self.resolve()?;
        Ok(Client::new(url.as_str(), &key)?)
    }

    /// The key is in the fragment, which a browser never sends.
    pub fn sign_in_link(&self) -> anyhow::Result<String> {
        let (url, key) = self.resolve()?;
        let key: String = form_urlencoded::byte_serialize(key.as_bytes()).collect();
        Ok(format!("{}/#key={key}", url.as_str().trim_end_matches('/').trim_end_matches("/v1")))
    }

    fn resolve(&self) -> anyhow::Result<(Url, String)> {
        let own =
            self.data_dir.addresses().url.unwrap_or_else(|| format!("http://{DEFAULT_ADDRESS}")).parse::<Url>()?;
        let url = self.url.as_ref().unwrap_or(&own);
        let key = match &self.api_key {
            Some(key) => key.clone(),
            None => {
                // The key in the data folder is this machine's admin key, which no other host is to see.
                ensure!(
                    url.origin() == own.origin() || is_loopback(url),
                    "There is no API key for {url}. Set LUTHIER_API_KEY."
                );
                let file = self.data_dir.path.join(API_KEY_FILE);
                std::fs::read_to_string(&file).with_context(|| {
                    let remedy = "Set LUTHIER_API_KEY, or start `luthier serve`, which writes one to";
                    format!("There is no API key. {remedy} {}", file.display())
                })?
            }
        };
        Ok((url.clone(), key.trim().to_owned()))
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_saved_key_is_not_for_another_host() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(API_KEY_FILE), "saved").unwrap();
        // Making a client sends nothing.
        let has_key = |url: &str| {
            let data_dir = DataDir { path: folder.path().to_owned() };
            Connection { url: url.parse().ok(), api_key: None, data_dir }.client().is_ok()
        };
        assert!(has_key("http://localhost:9000") && has_key("http://[::1]:8080"));
        assert!(!has_key("https://elsewhere.invalid"));
    }

    #[test]
    fn the_sign_in_link_holds_the_key_whole() {
        let (url, data_dir) = ("http://localhost:9000/v1/".parse().ok(), DataDir { path: "absent".into() });
        let connection = Connection { url, api_key: Some("a&b#c".into()), data_dir };
        assert_eq!(connection.sign_in_link().unwrap(), "http://localhost:9000/#key=a%26b%23c");
    }
}
