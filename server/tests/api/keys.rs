use futures::TryStreamExt;
use luthier_server::Config;
use reqwest::Method;
use serde_json::json;

use crate::{JOBS, Service, refusal, step, success};

#[tokio::test]
async fn a_key_is_shown_once_and_cannot_rise_above_itself() {
    let service = Service::start(Config::default()).await;
    let key = success(service.post("/v1/keys", json!({ "name": "laptop" }))).await;
    let (id, secret) = (key["id"].as_str().unwrap(), key["secret"].as_str().unwrap());
    assert_eq!(key["redacted_value"], format!("lk-...{}", &secret[secret.len() - 4..]));
    let with_key = |method, path: &str| service.anonymous(method, path).bearer_auth(secret);
    let me = success(with_key(Method::GET, "/v1/me")).await;
    assert_eq!((&me["key"]["id"], &me["admin"]), (&key["id"], &json!(false)));
    let listed = success(with_key(Method::GET, "/v1/keys?project=default")).await["data"].clone();
    assert!(listed == json!([me["key"]]) && listed[0]["last_used_at"].is_i64() && listed[0].get("secret").is_none());

    for (body, expected) in [
        (json!({ "name": "boss", "admin": true }), "403 admin_only"),
        (json!({ "name": "laptop" }), "400 name_taken"),
        (json!({ "name": "a\0" }), "400 invalid_value"),
        (json!({ "name": "a", "projct": "b" }), "400 invalid_request"),
    ] {
        assert_eq!(refusal(with_key(Method::POST, "/v1/keys").json(&body)).await, expected);
    }
    assert_eq!(refusal(service.post("/v1/projects", json!({ "name": "default" }))).await, "400 name_taken");
    let admin_key = format!("/v1/keys/{}", service.client.me().await.unwrap().key.id);
    assert_eq!(refusal(with_key(Method::DELETE, &admin_key)).await, "404 key_not_found");
    assert_eq!(refusal(service.request(Method::DELETE, &admin_key)).await, "400 key_is_configured");
    service.client.delete_key(id).await.unwrap();
    assert_eq!(refusal(with_key(Method::GET, "/v1/me")).await, "401 invalid_api_key");
}

#[tokio::test]
async fn revoking_a_key_on_any_server_ends_its_streams_and_links_and_no_others() {
    let service = Service::start(Config::default()).await;
    let lease = service.train().await;
    let files = json!({ "adapter": [], "training_state": [] });
    lease.record_checkpoint(&step(1), false, false, &files).await.unwrap();
    let job = format!("{JOBS}/{}", lease.job_id);
    let mut bystander = service.client.follow(&lease.job_id);
    bystander.try_next().await.unwrap();
    for here in [true, false] {
        let key = success(service.post("/v1/keys", json!({ "name": "leaked" }))).await;
        let get = |path: String| service.anonymous(Method::GET, &path).bearer_auth(key["secret"].as_str().unwrap());
        let stream = get(format!("{job}/events/stream")).send().await.unwrap();
        let link = success(get(format!("{job}/checkpoints"))).await["data"][0]["download_url"].clone();
        let download = || service.http.get(link.as_str().unwrap());
        assert_eq!(download().send().await.unwrap().status(), 200);

        let id = key["id"].as_str().unwrap();
        if here {
            service.client.delete_key(id).await.unwrap();
        } else {
            service.db.revoke_key(id).await.unwrap();
        }
        assert!(stream.text().await.is_err());
        assert_eq!(refusal(download()).await, "403 link_expired");
    }
    lease.metrics(&[step(2)]).await.unwrap();
    while bystander.try_next().await.unwrap().unwrap().metrics().is_none() {}
}
