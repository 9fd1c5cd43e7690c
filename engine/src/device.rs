//! Choosing and opening a device.

use std::fmt;
use std::str::FromStr;

use luthier_cpu::{CpuBackend, CpuSizes};
use luthier_cuda::{Card, CudaBackend, CudaSizes};
use luthier_kernels::{Backend, Precision, Sizes};
use luthier_spec::device::{DeviceClass, DeviceProfile};
use luthier_spec::{Finding, Precision as Setting};
use serde::{Deserialize, Serialize};

use crate::model::Architecture;
use crate::{Error, Result, plan, self_test};

pub const CLASSES: [DeviceClass; 5] =
    [DeviceClass::Cpu, DeviceClass::CpuBf16, DeviceClass::Sm75, DeviceClass::Sm80, DeviceClass::Sm89];
/// The share of a device's peak arithmetic that whole steps reach.
const CPU_EFFICIENCY: f64 = 0.7;
const CARD_EFFICIENCY: f64 = 0.45;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    #[default]
    Cpu,
    Cuda(usize),
}

pub struct OpenDevice {
    /// The processor or card, in words.
    pub name: String,
    pub backend: Box<dyn Backend>,
}

impl OpenDevice {
    /// As the job spec names it.
    pub fn precision(&self) -> Setting {
        setting(self.backend.precision())
    }
}

impl Device {
    /// Every GPU, else the CPU. A GPU that is present but unusable is an error, not a reason to use the CPU.
    pub fn detect() -> Result<Vec<Self>> {
        let cards = luthier_cuda::cards()?.len();
        Ok(if cards == 0 { vec![Self::Cpu] } else { (0..cards).map(Self::Cuda).collect() })
    }

    /// What the idle device offers. It is not opened.
    pub fn profile(self) -> Result<DeviceProfile> {
        let (name, class, memory_bytes, flops) = match self {
            Self::Cpu => {
                let has_bf16 = luthier_cpu::fastest_precision() == Precision::Bf16;
                let class = if has_bf16 { DeviceClass::CpuBf16 } else { DeviceClass::Cpu };
                let flops = CPU_EFFICIENCY * luthier_cpu::peak_flops()?;
                (luthier_cpu::describe(), class, plan::dependable(luthier_cpu::total_memory()), flops)
            }
            Self::Cuda(ordinal) => {
                let card = card(ordinal)?;
                card.check(card.fastest_precision())?;
                let class = match card.sm {
                    ..80 => DeviceClass::Sm75,
                    80..89 => DeviceClass::Sm80,
                    89.. => DeviceClass::Sm89,
                };
                (card.name.clone(), class, card.memory_bytes, CARD_EFFICIENCY * card.peak_flops())
            }
        };
        Ok(DeviceProfile { device: self.to_string(), name, class, memory_bytes: memory_bytes as u64, flops })
    }

    /// [`Self::open`], at a precision that is safe for this model.
    pub(crate) fn open_for(self, model: &Architecture, wanted: Setting) -> Result<OpenDevice> {
        model.check_precision(wanted)?;
        if wanted != Setting::Auto || !model.overflows_f16 {
            return self.open(wanted);
        }
        self.open(setting(automatic(self.profile()?.class, model)))
    }

    /// `Auto` gives the device's fastest precision but FP8.
    pub fn open(self, setting: Setting) -> Result<OpenDevice> {
        let refuse = |error| match error {
            luthier_kernels::Error::Unsupported(cause) if setting != Setting::Auto => {
                Finding::error("unsupported_precision", cause, "").param("precision").into()
            }
            error => Error::from(error),
        };
        match self {
            Self::Cpu => {
                let backend = CpuBackend::new(explicit(setting).unwrap_or_else(luthier_cpu::fastest_precision));
                Ok(OpenDevice { name: luthier_cpu::describe(), backend: Box::new(backend.map_err(refuse)?) })
            }
            Self::Cuda(ordinal) => {
                let card = card(ordinal)?;
                let precision = explicit(setting).unwrap_or(card.fastest_precision());
                card.check(precision).map_err(refuse)?;
                Ok(OpenDevice { name: card.name, backend: Box::new(CudaBackend::open(ordinal, precision)?) })
            }
        }
    }

    /// Trains a tiny model for a step here and on the CPU, and compares. Gives the device's name.
    pub fn self_test(self) -> Result<String> {
        let mut name = String::new();
        for head_size in self_test::HEAD_SIZES {
            let opened = self.open(Setting::Auto)?;
            name = opened.name;
            self_test::compare_with_cpu(opened.backend, head_size).map_err(|error| {
                Error::Device(format!("{self} ({name}) failed its self-test: {error}. Run `luthier doctor` for more."))
            })?;
        }
        Ok(name)
    }
}

fn automatic(class: DeviceClass, model: &Architecture) -> Precision {
    match class {
        DeviceClass::Sm75 if !model.overflows_f16 => Precision::F16,
        DeviceClass::Cpu | DeviceClass::Sm75 => Precision::F32,
        DeviceClass::CpuBf16 | DeviceClass::Sm80 | DeviceClass::Sm89 => Precision::Bf16,
    }
}

/// The sizes of the back end that [`Device::open_for`] would give on a device of this class.
pub fn sizes(
    class: DeviceClass,
    model: &Architecture,
    wanted: Setting,
) -> std::result::Result<Box<dyn Sizes>, Finding> {
    model.check_precision(wanted)?;
    let precision = explicit(wanted).unwrap_or_else(|| automatic(class, model));
    match (class, precision) {
        (DeviceClass::Cpu | DeviceClass::CpuBf16, Precision::F32 | Precision::Bf16) => {
            Ok(Box::new(CpuSizes { precision }))
        }
        (DeviceClass::Sm75, Precision::F32 | Precision::F16)
        | (DeviceClass::Sm80, Precision::F32 | Precision::F16 | Precision::Bf16)
        | (DeviceClass::Sm89, _) => Ok(Box::new(CudaSizes::typical(precision))),
        _ => {
            let message = format!("a device of class {class} cannot train in {wanted}");
            Err(Finding::error("unsupported_precision", message, "Set `precision: auto`.").param("precision"))
        }
    }
}

fn card(ordinal: usize) -> Result<Card> {
    let cards = luthier_cuda::cards()?;
    let found = cards.len();
    cards.into_iter().nth(ordinal).ok_or_else(|| {
        Error::Device(format!("there is no cuda:{ordinal}: {found} NVIDIA GPUs were found. Run `luthier doctor`."))
    })
}

const PRECISIONS: [(Setting, Precision); 4] = [
    (Setting::F32, Precision::F32),
    (Setting::Bf16, Precision::Bf16),
    (Setting::F16, Precision::F16),
    (Setting::Fp8, Precision::Fp8),
];

pub fn setting(precision: Precision) -> Setting {
    PRECISIONS.into_iter().find(|pair| pair.1 == precision).expect("every precision has a name").0
}

fn explicit(setting: Setting) -> Option<Precision> {
    PRECISIONS.into_iter().find(|pair| pair.0 == setting).map(|pair| pair.1)
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| format!("`{text}` is not a device: use cpu, or cuda:N with N from 0")),
        }
    }
}
