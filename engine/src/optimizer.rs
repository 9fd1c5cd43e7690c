//! All that training changes, in host memory.

use luthier_kernels::{Moment, MomentFormat};
use luthier_spec::Optimizer;

const MOMENTS: [Moment; 2] = [Moment::First, Moment::Second];

pub fn moment_format(optimizer: Optimizer) -> MomentFormat {
    match optimizer {
        Optimizer::Adamw => MomentFormat::F32,
        Optimizer::Adamw8bit => MomentFormat::Blockwise,
    }
}

/// Device memory for the parameters, their gradients and both moments.
pub fn state_bytes(optimizer: Optimizer, parameters: usize) -> usize {
    2 * (size_of::<f32>() * parameters + moment_format(optimizer).bytes(parameters))
}

/// AdamW's two moments as a device holds them, in the adapter's layout.
#[derive(Clone, Debug, PartialEq)]
pub struct Moments {
    pub format: MomentFormat,
    pub parameters: usize,
    pub words: [Vec<u32>; 2],
}

impl Moments {
    pub fn encode(format: MomentFormat, values: [&[f32]; 2]) -> Self {
        let words = [0, 1].map(|index| bytemuck::pod_collect_to_vec(&format.encode(MOMENTS[index], values[index])));
        Self { format, parameters: values[0].len(), words }
    }

    pub fn to_f32(&self) -> [Vec<f32>; 2] {
        [0, 1]
            .map(|index| self.format.decode(MOMENTS[index], bytemuck::cast_slice(&self.words[index]), self.parameters))
    }

    /// Every bit stays if the format does.
    pub fn converted(self, format: MomentFormat) -> Self {
        if format == self.format { self } else { Self::encode(format, self.to_f32().each_ref().map(Vec::as_slice)) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Learned {
    pub parameters: Vec<f32>,
    pub moments: Moments,
}

impl Learned {
    pub fn start(parameters: Vec<f32>, optimizer: Optimizer) -> Self {
        let format = moment_format(optimizer);
        let words = [(); 2].map(|()| vec![0; format.bytes(parameters.len()) / size_of::<u32>()]);
        Self { moments: Moments { format, parameters: parameters.len(), words }, parameters }
    }
}
