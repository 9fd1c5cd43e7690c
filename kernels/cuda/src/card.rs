//! What each card can do.

use luthier_kernels::{Error, Precision, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub name: String,
    /// The compute capability: 90 for 9.0.
    pub sm: u32,
    pub memory_bytes: usize,
    pub multiprocessors: usize,
}

impl Card {
    /// Turing.
    pub const OLDEST_SM: u32 = 75;

    /// The fastest that is safe without being asked for.
    pub fn fastest_precision(&self) -> Precision {
        if self.sm >= 80 { Precision::Bf16 } else { Precision::F16 }
    }

    /// Roughly the tensor cores' ceiling at [`Self::fastest_precision`], for estimates.
    pub fn peak_flops(&self) -> f64 {
        const TYPICAL_CLOCK_HZ: f64 = 1.6e9;
        let per_cycle = match self.sm {
            80 => 2048,
            90 => 4096,
            100 | 103 => 8192,
            _ => 1024,
        };
        (per_cycle * self.multiprocessors) as f64 * TYPICAL_CLOCK_HZ
    }

    /// Refuses what the card cannot do, with the remedy.
    pub fn check(&self, precision: Precision) -> Result<()> {
        let capability = |sm: u32| format!("{}.{}", sm / 10, sm % 10);
        let (what, remedy) = match precision {
            _ if self.sm < Self::OLDEST_SM => ("training", "use a T4, an RTX 20 series or a newer card, or the CPU"),
            Precision::Fp8 => ("fp8", "set precision to auto, or use an Ada, Hopper or Blackwell card"),
            _ => ("bf16", "set precision to auto or f16"),
        };
        let needed = if self.sm < Self::OLDEST_SM { Self::OLDEST_SM } else { oldest_sm_for(precision) };
        if self.sm >= needed {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "{} has compute capability {}, and {what} needs {}: {remedy}",
            self.name,
            capability(self.sm),
            capability(needed)
        )))
    }
}

pub(crate) fn oldest_sm_for(precision: Precision) -> u32 {
    match precision {
        Precision::F32 | Precision::F16 => Card::OLDEST_SM,
        Precision::Bf16 => 80,
        Precision::Fp8 => 89,
    }
}

/// The most shared memory that a block can have. A card not listed gets the least of any since Ampere.
pub fn shared_limit(sm: u32) -> usize {
    1024 * match sm {
        ..80 => 64,
        80 | 87 => 163,
        90 | 100 | 103 => 227,
        _ => 99,
    }
}
