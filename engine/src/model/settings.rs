//! What a model allows of a job's settings.

use luthier_data::ModelLimits;
use luthier_kernels::Storage;
use luthier_spec::{Finding, JobSpec, Precision, Quantization};

use super::{Architecture, Projection};

impl Architecture {
    pub fn limits(&self) -> ModelLimits {
        ModelLimits { embedding_rows: self.vocabulary, context: self.context, extrapolates: self.slopes.is_some() }
    }

    /// Fills in what the model decides, and refuses what it rules out.
    pub fn resolve(&self, spec: &mut JobSpec) -> Result<(), Finding> {
        self.check_precision(spec.precision)?;
        if self.ready_4bit.is_none() {
            return Ok(());
        }
        let conflict = |param: &str, value: &str, remedy: &str| {
            let message = format!("the model's weights are already in 4 bits, which rules out {value}");
            Err(Finding::error("quantized_model", message, format!("Set {remedy}, or name the unquantized model."))
                .param(param))
        };
        if spec.quantization == Quantization::Int8 {
            return conflict("quantization", "int8", "`quantization: nf4`");
        }
        if spec.precision == Precision::Fp8 {
            return conflict("precision", "fp8", "`precision: auto`");
        }
        spec.quantization = Quantization::Nf4;
        Ok(())
    }

    pub fn check_precision(&self, precision: Precision) -> Result<(), Finding> {
        if self.overflows_f16 && precision == Precision::F16 {
            let message = format!("a {} model has activations too large for f16", self.kind);
            let remedy = "Set `precision: auto`, which is bf16 where the device has it and f32 elsewhere.";
            return Err(Finding::error("unsupported_precision", message, remedy).param("precision"));
        }
        Ok(())
    }

    /// A 4-bit checkpoint keeps its own values whatever is asked. If it skips a module, the whole projection is
    /// expanded, since rounding that module would train the adapter for another model.
    pub fn storage(&self, layer: usize, projection: Projection, quantization: Quantization) -> Storage {
        let paths = || self.modules[projection].iter().map(|module| self.layer_path(layer, module.path));
        match (&self.ready_4bit, quantization) {
            (Some(ready), _) if paths().any(|path| ready.skips(&path)) => Storage::Dense(self.stored),
            (Some(ready), _) if !ready.double => Storage::Nf4Plain,
            (Some(_), _) | (None, Quantization::Nf4) => Storage::Nf4,
            (None, Quantization::Int8) => Storage::Int8,
            (None, Quantization::None) => Storage::Dense(self.stored),
        }
    }
}
