//! `luthier doctor`: what this machine can train on, and whether it computes correctly.

use anyhow::Context;
use clap::builder::FalseyValueParser;
use indicatif::HumanBytes;
use luthier_checks::Check;
use luthier_engine::Device;
use luthier_spec::Precision;
use luthier_worker::devices::DeviceChoice;
use serde_json::json;

use crate::terminal::Format;

#[derive(clap::Args)]
pub struct Args {
    /// auto (the CPU and every GPU), cpu or cuda:N
    #[arg(long, env = "LUTHIER_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// Test the kernels at this precision: auto, f32, bf16, f16 or fp8
    #[arg(long, env = "LUTHIER_PRECISION", default_value = "auto", value_parser = crate::spelled::<Precision>)]
    precision: Precision,
    /// Test the kernels at the sizes of real models too
    #[arg(long, env = "LUTHIER_THOROUGH", value_parser = FalseyValueParser::new())]
    thorough: bool,
    /// Only compile every CUDA kernel for a card, such as sm_90. Needs NVRTC but no GPU
    #[arg(long, env = "LUTHIER_COMPILE_FOR", value_name = "sm_NN", value_parser = compute_capability)]
    compile_for: Option<u32>,
    #[command(flatten)]
    format: Format,
}

fn compute_capability(text: &str) -> Result<u32, &'static str> {
    text.strip_prefix("sm_").and_then(|number| number.parse().ok()).ok_or("name a card as sm_NN, such as sm_90")
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(sm) = args.compile_for {
        return compile_for(sm, args.format);
    }
    for library in luthier_cuda::libraries() {
        let (name, Ok(detail) | Err(detail)) = (library.name, &library.found);
        let line = json!({"library": name, "found": library.found.is_ok(), "detail": detail});
        args.format.print(&line, format_args!("{name}: {detail}"))?;
    }
    let devices = match args.device {
        DeviceChoice::Only(device) => vec![device],
        DeviceChoice::Auto => {
            std::iter::once(Device::Cpu).chain((0..luthier_cuda::cards()?.len()).map(Device::Cuda)).collect()
        }
    };
    let mut failed = Vec::new();
    for device in devices {
        let faults = examine(device, &args).unwrap_or_else(|error| vec![format!("{error:#}")]);
        for fault in &faults {
            args.format
                .print(&json!({"device": device.to_string(), "fault": fault}), format_args!("{device}: {fault}"))?;
        }
        failed.extend(faults.first().map(|_| device.to_string()));
    }
    anyhow::ensure!(failed.is_empty(), "{} cannot be trusted with a job", failed.join(" and "));
    Ok(())
}

/// Prints a summary of the device, and gives its faults.
fn examine(device: Device, args: &Args) -> anyhow::Result<Vec<String>> {
    let opened = device.open(args.precision)?;
    let (precision, free_bytes) = (opened.precision(), opened.backend.capacity()?.free_bytes);
    let name = opened.name;
    drop(opened.backend);

    let mut checks = luthier_checks::all();
    if args.thorough {
        checks.extend(luthier_checks::large());
    }
    let run = |check: &Check| {
        let mut backend = device.open(args.precision)?.backend;
        check.run(backend.as_mut()).with_context(|| check.name.clone())
    };
    let mut faults: Vec<String> =
        checks.iter().filter_map(|check| run(check).err()).map(|e| format!("{e:#}")).collect();
    faults.extend(device.self_test().err().map(|error| error.to_string()));

    let (total, free) = (checks.len() + 1, HumanBytes(free_bytes as u64));
    let passed = total - faults.len();
    let line = json!({
        "device": device.to_string(),
        "name": name,
        "free_bytes": free_bytes,
        "precision": precision,
        "checks": total,
        "passed": passed,
    });
    args.format
        .print(&line, format_args!("{device}: {name}, {free} free; {passed} of {total} checks pass in {precision}"))?;
    Ok(faults)
}

fn compile_for(sm: u32, format: Format) -> anyhow::Result<()> {
    for luthier_cuda::CompiledKernel { name, cubin_bytes, shared_bytes } in luthier_cuda::compile_for(sm)? {
        let line = json!({"name": name, "cubin_bytes": cubin_bytes, "shared_bytes": shared_bytes});
        format.print(&line, format_args!("{name}: {cubin_bytes} bytes of code, {shared_bytes} of shared memory"))?;
    }
    Ok(())
}
