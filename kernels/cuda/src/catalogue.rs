//! Every kernel that a card can need.

use luthier_kernels::{DType, Error, Precision, Result};

use crate::card::oldest_sm_for;
use crate::device::Compiler;
use crate::program::Target;
use crate::{Card, Program, attention, linear, ops, shared_limit};

/// What a back end loads when it opens: all but attention over a tree, whose variants depend on the model.
pub(crate) fn resident_programs(target: Target) -> Vec<Program> {
    let mut programs = vec![
        attention::cached::program(target),
        ops::activation::program(target),
        ops::adamw::program(target),
        ops::cross_entropy::program(target),
        ops::norm::program(target),
        ops::norm::general_program(target),
        ops::rope::program(target),
        ops::rows::program(target),
        linear::adapter::program(target),
        linear::dropout::program(target),
        linear::quantized::program(target),
    ];
    if target.act != DType::F32 {
        programs.push(linear::lora::program(target));
    }
    if target.act == Precision::Fp8.activation() && target.sm >= oldest_sm_for(Precision::Fp8) {
        programs.push(linear::fp8::program(target));
    }
    programs
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompiledKernel {
    /// With the definitions of its variant.
    pub name: String,
    /// Of the cubin that holds it, with the other kernels of its file.
    pub cubin_bytes: usize,
    pub shared_bytes: usize,
}

/// Compiles every variant for a card of this compute capability (90 for 9.0). It needs NVRTC, but no card.
pub fn compile_for(sm: u32) -> Result<Vec<CompiledKernel>> {
    if sm < Card::OLDEST_SM {
        return Err(Error::Unsupported(format!("sm_{sm} is too old: name sm_{} or later", Card::OLDEST_SM)));
    }
    let programs: Vec<Program> = [Precision::F32, Precision::F16, Precision::Bf16]
        .into_iter()
        .filter(|&precision| sm >= oldest_sm_for(precision))
        .map(|precision| Target { sm, act: precision.activation() })
        .flat_map(|target| [attention::programs(target), resident_programs(target)].concat())
        .collect();
    let cubins = Compiler::new(sm, sm)?.compile(&programs)?;

    let mut kernels = Vec::new();
    for (program, cubin) in programs.iter().zip(cubins) {
        let defines: Vec<String> = program.defines.iter().map(|(name, value)| format!("{name}={value}")).collect();
        for entry in &program.entries {
            let name = format!("{}[{}]", entry.name, defines.join(","));
            let section = format!(".text.{}\0", entry.name);
            if !cubin.windows(section.len()).any(|bytes| bytes == section.as_bytes()) {
                return Err(Error::Device(format!("{} defines no kernel {name}", program.file)));
            }
            let (shared_bytes, limit) = (entry.shared_bytes, shared_limit(sm));
            if shared_bytes > limit {
                let problem = format!("{name} needs {shared_bytes} bytes of shared memory, and sm_{sm} has {limit}");
                return Err(Error::Device(problem));
            }
            kernels.push(CompiledKernel { name, cubin_bytes: cubin.len(), shared_bytes });
        }
    }
    Ok(kernels)
}
