//! The product from outside: real processes, real Postgres, a real S3 server.
//!
//! Tests that need Python (`LUTHIER_TEST_PYTHON`, with openai, torch, transformers and peft) or SeaweedFS (`weed` on
//! `PATH`) say so and skip where it is missing, unless `CI` is set.

mod chat;
mod cli;
mod dashboard;
mod deploy;
mod example;
mod export;
mod faults;
mod hub;
mod import;
mod preview;
mod recovery;
mod service;
mod sources;
mod support;
mod tasks;
mod train;
