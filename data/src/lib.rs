//! Training data: files -> rows -> conversations -> tokens and loss masks -> each step's rows.
//!
//! An [`Encoder`] streams files into a [`Dataset`], and a [`Schedule`] says which of its items each step takes.

mod chat;
mod conversation;
mod dataset;
mod encoder;
mod inspect;
mod length;
mod limits;
mod read;
mod report;
mod scan;
mod schedule;
mod shape;
mod template;
mod tokenizer;

pub use chat::{Chat, TextStream};
pub use dataset::{Dataset, Sequence};
pub use encoder::{Encoder, ModelLimits};
pub use inspect::{check_rows, first_rows};
pub use read::{InputFile, Slice};
pub use schedule::Schedule;
