//! A large file up and down again, whole and in parts.

use anyhow::{Context, Result, ensure};
use axum::body::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use luthier_client::{Client, Method};
use luthier_spec::wire::{File, Upload, UploadPart};
use reqwest::multipart::{Form, Part};
use serde::de::DeserializeOwned;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::Service;

const MEGABYTE: u64 = 1_000_000;
const PART_MEGABYTES: u64 = 64;
const GOAL_MEGABYTES: u64 = 200;

pub async fn run(service: &Service, megabytes: u64) -> Result<bool> {
    let client = &service.client;
    for in_parts in [false, true] {
        let start = Instant::now();
        let file = if in_parts { upload_in_parts(client, megabytes).await? } else { upload(client, megabytes).await? };
        let up = start.elapsed();
        let body =
            client.request(Method::GET, &["v1", "files", &file.id, "content"]).send().await?.error_for_status()?;
        let hash =
            body.bytes_stream().try_fold(Sha256::new(), async |hash, chunk| Ok(hash.chain_update(chunk))).await?;
        ensure!(
            file.bytes == megabytes * MEGABYTE && hex::encode(hash.finalize()) == file.sha256,
            "the file has changed"
        );
        let way = if in_parts { "in parts" } else { "whole" };
        println!("{megabytes} MB {way}: up in {up:.1?}, down in {:.1?}", start.elapsed() - up);
        client.delete_file(&file.id).await?;
    }
    let peak = service.peak_megabytes()?;
    println!("the server's peak memory: {peak} MB");
    println!("  goal of {GOAL_MEGABYTES} MB: {}", if peak < GOAL_MEGABYTES { "met" } else { "MISSED" });
    Ok(peak < GOAL_MEGABYTES)
}

fn data(megabytes: u64) -> Part {
    let megabyte: Bytes = (0..MEGABYTE).map(|place| (place % 251) as u8).collect();
    let chunks = stream::repeat(megabyte).take(megabytes as usize).map(Ok::<_, std::io::Error>);
    Part::stream(reqwest::Body::wrap_stream(chunks)).file_name("large")
}

async fn post<T: DeserializeOwned>(client: &Client, path: &[&str], form: Form) -> Result<T> {
    Ok(client.request(Method::POST, path).multipart(form).send().await?.error_for_status()?.json().await?)
}

async fn upload(client: &Client, megabytes: u64) -> Result<File> {
    post(client, &["v1", "files"], Form::new().text("purpose", "fine-tune").part("file", data(megabytes))).await
}

async fn upload_in_parts(client: &Client, megabytes: u64) -> Result<File> {
    let description = json!({ "bytes": megabytes * MEGABYTE, "filename": "large", "purpose": "fine-tune" });
    let Upload { id, .. } = client.call(Method::POST, &["v1", "uploads"], Some(&description)).await?;
    let mut part_ids = Vec::new();
    for sent in (0..megabytes).step_by(PART_MEGABYTES as usize) {
        let form = Form::new().part("data", data(PART_MEGABYTES.min(megabytes - sent)));
        part_ids.push(post::<UploadPart>(client, &["v1", "uploads", &id, "parts"], form).await?.id);
    }
    let parts = json!({ "part_ids": part_ids });
    let upload: Upload = client.call(Method::POST, &["v1", "uploads", &id, "complete"], Some(&parts)).await?;
    upload.file.context("the upload has no file")
}
