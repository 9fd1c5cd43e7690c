//! One file a family of operations: its cases, the calls and the reference.

pub mod activation;
pub mod adamw;
pub mod attention;
pub mod head;
pub mod linear;
pub mod loss;
pub mod memory;
pub mod norm;
pub mod rope;
