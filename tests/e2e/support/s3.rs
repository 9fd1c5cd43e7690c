//! SeaweedFS as an S3 server on loopback.

use std::fs::{self, File};
use std::net::TcpListener;

use serde_json::json;
use tokio::process::{Child, Command};

use super::workspace::Workspace;
use super::{eventually, tools};

const KEY_ID: &str = "test-key";
const SECRET: &str = "test-secret";

/// Dropping it kills the server.
pub struct S3 {
    pub port: u16,
    /// Followed by an object's path as S3 knows it, this URL reads and writes the object with no signature.
    pub buckets: String,
    _server: Child,
}

/// Makes a new bucket the storage of the workspace's commands.
pub async fn serve(workspace: &mut Workspace) -> Option<S3> {
    let mut weed = Command::new(tools::program("weed")?);
    let identity = json!({
        "name": "test",
        "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    });
    workspace.write("weed/s3.json", json!({"identities": [identity]}).to_string());
    weed.current_dir(workspace.path("weed")).stderr(File::create(workspace.path("weed/log")).unwrap());
    weed.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]);
    weed.args(["-s3", "-s3.config=s3.json", "-master.volumeSizeLimitMB=64", "-volume.max=30"]);
    weed.args(["-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);
    // The listeners stay open until all eight ports are chosen, so that they differ.
    let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = listeners.each_ref().map(|listener| listener.local_addr().unwrap().port());
    for (part, ports) in ["s3", "filer", "master", "volume"].iter().zip(ports.chunks(2)) {
        weed.args([format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]);
    }
    drop(listeners);
    let mut server = weed.kill_on_drop(true).spawn().unwrap();

    // A bucket is a folder of the filer's.
    let (s3, buckets) = (format!("http://127.0.0.1:{}", ports[0]), format!("http://127.0.0.1:{}/buckets", ports[2]));
    eventually("SeaweedFS answers", async || {
        assert!(server.try_wait().unwrap().is_none(), "{}", fs::read_to_string(workspace.path("weed/log")).unwrap());
        reqwest::get(&s3).await.ok()
    })
    .await;
    reqwest::Client::new().post(format!("{buckets}/luthier/")).send().await.unwrap().error_for_status().unwrap();

    workspace.set("LUTHIER_STORAGE_URL", "s3://luthier/some/prefix");
    workspace.set("AWS_ENDPOINT", s3);
    workspace.set("AWS_ALLOW_HTTP", true);
    workspace.set("AWS_ACCESS_KEY_ID", KEY_ID);
    workspace.set("AWS_SECRET_ACCESS_KEY", SECRET);
    Some(S3 { port: ports[0], buckets, _server: server })
}
