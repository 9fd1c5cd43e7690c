//! Every check on each code path, under emulation.
//!
//! `CHECK=attention/window cargo test -p luthier-cuda sm_80_bf16 -- --nocapture` runs those whose names start so.

use std::time::Instant;

use luthier_checks::{Check, Report};
use luthier_emulator::{Emulator, Order};
use luthier_kernels::Precision;

fn run(check: &Check, card: Emulator, precision: Precision) -> Result<Report, String> {
    check.run(&mut card.backend(precision)).map_err(|failure| failure.to_string())
}

fn assert_all_pass(outcome: impl Fn(&Check) -> Result<Report, String>) {
    let prefix = std::env::var("CHECK").unwrap_or_default();
    let checks: Vec<_> = luthier_checks::all().into_iter().filter(|check| check.name.starts_with(&prefix)).collect();
    assert!(!checks.is_empty(), "no check's name starts with {prefix:?}");
    let mut failures = Vec::new();
    for check in &checks {
        let start = Instant::now();
        match outcome(check) {
            Ok(report) => println!("{}: {report}, {:.2?}", check.name, start.elapsed()),
            Err(failure) => failures.push(format!("{}: {failure}", check.name)),
        }
    }
    assert!(failures.is_empty(), "{} of {} checks failed:\n{}", failures.len(), checks.len(), failures.join("\n"));
}

#[test]
fn sm_75_f16() {
    assert_all_pass(|check| run(check, Emulator::new(75), Precision::F16));
}

#[test]
fn sm_75_f32() {
    assert_all_pass(|check| run(check, Emulator::new(75), Precision::F32));
}

#[test]
fn sm_80_bf16_in_both_orders() {
    assert_all_pass(|check| {
        let ascending = run(check, Emulator::new(80), Precision::Bf16)?;
        let descending = run(check, Emulator::new(80).order(Order::Descending), Precision::Bf16)?;
        if ascending == descending { Ok(ascending) } else { Err("the threads' order changes the bits".into()) }
    });
}

/// With few multiprocessors, each block takes a larger tile.
#[test]
fn sm_80_f16() {
    assert_all_pass(|check| run(check, Emulator::new(80).multiprocessors(2).order(Order::Descending), Precision::F16));
}

#[test]
fn sm_89_fp8() {
    assert_all_pass(|check| run(check, Emulator::new(89), Precision::Fp8));
}

/// With an H100's many multiprocessors, reductions are split among blocks.
#[test]
fn sm_90_bf16() {
    assert_all_pass(|check| run(check, Emulator::new(90).multiprocessors(132), Precision::Bf16));
}

/// Only Hopper has a second forward kernel, for long rows that fill the card.
#[test]
fn sm_90_f16_attention_over_a_long_row() {
    let check = luthier_checks::large().into_iter().find(|check| check.name == "attention/large, one head");
    run(&check.unwrap(), Emulator::new(90).multiprocessors(2).order(Order::Descending), Precision::F16).unwrap();
}

#[test]
fn the_checks_notice_an_exponent_two_percent_off() {
    let (name, text) = luthier_cuda::sources().find(|(name, _)| *name == "common.cuh").unwrap();
    let spoiled = format!("{text}\n#define fast_exp2(x) fast_exp2(1.02f * (x))\n").leak();
    let checks = luthier_checks::all();
    for check in ["attention/nested prefixes", "loss/odd vocabulary", "activation/gated silu"] {
        let check = checks.iter().find(|it| it.name == check).unwrap();
        let outcome = check.run(&mut Emulator::new(80).source(name, spoiled).backend(Precision::Bf16));
        assert!(matches!(outcome, Err(luthier_checks::Failure::Mismatch(_))), "{}: {outcome:?}", check.name);
    }
}
