//! The deployment files. No container runs here: the compose file's commands run as plain processes.

mod compose;

use std::fs;

use luthier_client::Client;
use luthier_spec::Status;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::support::process::Run;
use crate::support::workspace::{WEIGHTS, Workspace};
use crate::support::{assert_mentions, eventually, repository, service, tools};
use compose::Compose;

const CHART_VALUES: &str = "image.cpu=cpu,image.gpu=gpu,secrets.connections=connections,secrets.adminKey=key";

#[tokio::test]
async fn the_dockerfile_passes_hadolint() {
    let Some(hadolint) = tools::program("hadolint") else { return };
    Command::new(hadolint).arg(repository("Dockerfile")).succeeds().await;
}

#[tokio::test]
async fn the_chart_renders_valid_objects_and_names_a_missing_value() {
    let (Some(helm), Some(validator)) = (tools::program("helm"), tools::program("kubernetes-validate")) else { return };
    let render = |values: &str| {
        let mut command = Command::new(&helm);
        command.args(["template", "test", "--set", values]).arg(repository("deploy/chart"));
        command
    };
    assert_mentions(&render("image.cpu=cpu,image.gpu=gpu").fails().await, &["Set secrets."]);

    let scaled = render(CHART_VALUES).succeeds().await.stdout;
    assert_mentions(&scaled, &["kind: ScaledObject", "scaleTargetRef: {name: test-gpu-worker}"]);
    let everything_else = "gpuWorker.autoscaling.enabled=false,gpuWorker.dataClaim=models,gpuWorker.nodeSelector.a=b,\
                           gpuWorker.runtimeClassName=nvidia,serviceAccountName=me,image.pullSecrets[0].name=pull,\
                           ingress.host=luthier.example,ingress.tlsSecret=tls,ingress.className=nginx";
    let fixed = render(&format!("{CHART_VALUES},{everything_else}")).succeeds().await.stdout;

    let workspace = Workspace::new();
    workspace.write("chart.yaml", format!("{scaled}\n{fixed}"));
    let report = workspace.command(validator).args(["--strict", "chart.yaml"]).succeeds().await.stdout;
    // All but KEDA's two objects, whose schemas are not Kubernetes' own.
    assert_eq!(report.matches("passed for resource").count(), 9, "{report}");
}

#[tokio::test]
async fn the_compose_files_commands_train_a_job() {
    let workspace = Workspace::new();
    let Some(compose) = Compose::read(&workspace).await else { return };
    compose.command("secrets", 0).succeeds().await;
    compose.initialize_postgres().await;
    let stores = tokio::join!(compose.up("postgres", 0), compose.up("storage", 0));
    let pool = tokio::join!(compose.up("server", 0), compose.up("worker", 0), compose.up("worker", 1));

    let url = format!("http://{}:8080", compose.address("server", 0));
    let key = fs::read_to_string(compose.volume("server").join("luthier/api_key")).unwrap();
    let client = Client::new(&url, key.trim()).unwrap();
    let mut submit = workspace.luthier("submit job.json");
    let id = submit.env("LUTHIER_URL", &url).env("LUTHIER_API_KEY", key.trim()).succeeds().await.stdout;
    let ended = async || Some(client.job(id.trim()).await.unwrap()).filter(|job| job.status.is_terminal());
    let job = eventually("the job ends", ended).await;
    assert_eq!(job.status, Status::Succeeded, "{:?}", job.error);

    let mut archive = service::download(&client.checkpoints(&job.id).await.unwrap()[0].download_url).await;
    let mut adapter = Vec::new();
    std::io::copy(&mut archive.by_name(WEIGHTS).unwrap(), &mut adapter).unwrap();
    assert!(adapter == workspace.train("alone").await.adapter, "the adapter differs from that of `train`");

    let unsigned = reqwest::get(format!("http://{}:8333/luthier/", compose.address("storage", 0))).await.unwrap();
    assert_eq!(unsigned.status(), 403, "the bucket is open to anyone");
    // Without TLS, a gRPC server answers HTTP/2's greeting with its settings.
    let mut grpc = TcpStream::connect((compose.address("storage", 0), 18333)).await.unwrap();
    grpc.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    assert!(grpc.read_u8().await.is_err(), "anyone can add credentials to the storage");
    drop((pool, stores));
}
