//! Whole jobs on tiny models, through the engine's public interface.

mod dpo;
mod evaluation;
mod examples;
mod generate;
mod memory;
mod optimizer;
mod origin;
mod parity;
mod refusals;
mod resume;
mod support;
mod untrained;
