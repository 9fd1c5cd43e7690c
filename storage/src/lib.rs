//! Where bytes come from and go to: object storage, the Hugging Face Hub and local files.

mod access;
mod archive;
mod error;
pub mod history;
mod hub;
pub mod keys;
mod model;
mod object;
mod source;
mod store;

pub use access::Access;
pub use error::Error;
pub use model::{Fingerprint, Model, OnDownload};
pub use object::{CheckpointFiles, Object, StoredFile};
pub use source::{Data, DataFile, Source, TRANSFERS_AT_ONCE, find_files, is_archive, unzip};
pub use store::Storage;
