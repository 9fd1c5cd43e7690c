use luthier_server::Config;
use reqwest::multipart::{Form, Part};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::{KEY, Service, python, refusal, success};

impl Service {
    /// The path of a new upload.
    async fn begin_upload(&self, bytes: u64) -> String {
        let upload =
            json!({ "bytes": bytes, "filename": "../a.txt", "purpose": "fine-tune", "mime_type": "text/plain" });
        format!("/v1/uploads/{}", success(self.post("/v1/uploads", upload)).await["id"].as_str().unwrap())
    }

    fn part(&self, upload: &str, text: &'static str) -> RequestBuilder {
        self.request(Method::POST, &format!("{upload}/parts")).multipart(Form::new().part("data", Part::text(text)))
    }
}

#[tokio::test]
async fn parts_are_joined_in_the_order_named_into_one_file_however_often_that_is_asked() {
    let service = Service::start(Config { max_upload_bytes: 1000, ..Config::default() }).await;
    let upload = service.begin_upload(3).await;
    let part = async |text| success(service.part(&upload, text)).await["id"].clone();
    let (c, unused, ab) = tokio::join!(part("c"), part("x"), part("ab"));
    let foreign = success(service.part(&service.begin_upload(1).await, "c")).await["id"].clone();
    let md5 = "900150983CD24FB0D6963F7D28E17F72";
    let complete = |ids: &[&Value]| service.post(&format!("{upload}/complete"), json!({ "part_ids": ids, "md5": md5 }));
    for wrong in [&[&ab][..], &[&ab, &c, &unused], &[&c, &c, &c], &[&ab, &foreign], &[&c, &ab]] {
        assert_eq!(refusal(complete(wrong)).await, "400 upload_mismatch");
    }
    assert_eq!(service.stored().len(), 4);

    let (first, racing) = tokio::join!(success(complete(&[&ab, &c])), success(complete(&[&ab, &c])));
    assert!(first["status"] == "completed" && first == racing && first == success(complete(&[&ab, &c])).await);
    let file = first["file"]["id"].as_str().unwrap();
    let content = service.request(Method::GET, &format!("/v1/files/{file}/content")).send().await.unwrap();
    assert_eq!(content.text().await.unwrap(), "abc");
    assert_eq!(service.list("/v1/files").await.0, [file]);
    assert_eq!(refusal(service.part(&upload, "late")).await, "400 upload_ended");
    assert_eq!(refusal(service.post(&format!("{upload}/cancel"), json!({}))).await, "400 upload_ended");
    service.swept_after(0).await;
    assert_eq!(service.stored().len(), 2);

    let huge = json!({ "bytes": 1001, "filename": "a", "purpose": "fine-tune" });
    assert_eq!(refusal(service.post("/v1/uploads", huge)).await, "413 file_too_large");
}

#[tokio::test]
async fn cancelled_abandoned_and_half_written_uploads_leave_nothing() {
    let service = Service::start(Config::default()).await;
    let (cancelled, abandoned) = (service.begin_upload(1).await, service.begin_upload(1).await);
    for upload in [&cancelled, &abandoned] {
        success(service.part(upload, "a")).await;
    }
    let kept = service.upload("kept", b"a").await.unwrap().id;
    // As a server that is killed during an upload leaves it.
    let project = service.client.me().await.unwrap().project.id;
    let key = luthier_storage::keys::upload(&project, &service.db.expect_upload(&project).await.unwrap());
    std::fs::write(service.dir.path().join(format!("storage/{key}#1")), "half").unwrap();
    for _ in 0..2 {
        assert_eq!(success(service.post(&format!("{cancelled}/cancel"), json!({}))).await["status"], "cancelled");
    }
    service.swept_after(23).await;
    assert_eq!(service.stored().len(), 3);
    service.swept_after(1).await;
    assert_eq!(service.stored(), [luthier_storage::keys::upload(&project, &kept)]);
    assert_eq!(refusal(service.part(&abandoned, "a")).await, "400 upload_ended");
}

#[tokio::test]
async fn openais_sdk_uploads_in_parts() {
    let service = Service::start(Config::default()).await;
    let script = "
import hashlib, pathlib, sys
from openai import OpenAI
client, data = OpenAI(base_url=sys.argv[1], api_key=sys.argv[2]), bytes(range(251)) * 12000
pathlib.Path('rows').write_bytes(data)
upload = client.uploads.upload_file_chunked(
    file=pathlib.Path('rows'), mime_type='text/jsonl', purpose='fine-tune', part_size=1 << 21,
    md5=hashlib.md5(data).hexdigest(),
)
print(upload.status, upload.file.filename, client.files.content(upload.file.id).content == data)";
    let url = format!("http://{}/v1", service.address);
    let Some(printed) = python(service.dir.path(), &["-c", script, &url, KEY]).await else { return };
    assert_eq!(printed, "completed rows True\n");
}
