//! The adapter as one flat f32 vector, and where each matrix lies in it.

mod peft;

use std::io;
use std::ops::Range;

use luthier_kernels::{LinearShape, Lora, LoraPart, Storage};
use luthier_spec::{Finding, LoraSpec, Quantization, TargetModules};

pub use peft::{ADAPTER_FILES, PICKLED_WEIGHTS, PeftAdapter, peft_config};

use crate::model::{Architecture, Module, PerProjection, Projection};
use crate::random::Random;
use crate::tensors::{self, TensorFile};

/// An A or a B.
#[derive(Clone, Debug)]
struct Factor {
    /// As in PEFT's files.
    name: String,
    shape: [usize; 2],
    offset: usize,
    is_a: bool,
}

impl Factor {
    fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.shape[0] * self.shape[1]
    }
}

/// A module with an adapter, which adds `scale * B A` to its weights.
#[derive(Clone, Debug)]
pub struct Adapted {
    /// The whole path, as PEFT has it.
    pub path: String,
    pub inputs: usize,
    pub outputs: usize,
    pub scale: f32,
    /// `[rank, inputs]`
    pub a: Range<usize>,
    /// `[outputs, rank]`
    pub b: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct AdapterLayout {
    /// Each layer's products, with their adapters.
    pub layers: Vec<PerProjection<LinearShape>>,
    /// The adapted modules, as `target_modules` names them.
    pub targets: Vec<&'static str>,
    /// Whether the base model's files hold their weights as `[inputs, outputs]`, which PEFT must be told.
    pub transposed: bool,
    /// In the vector's order, without gaps.
    factors: Vec<Factor>,
    adapted: Vec<Adapted>,
}

impl AdapterLayout {
    pub fn new(model: &Architecture, lora: &LoraSpec) -> Result<Self, Finding> {
        Ok(Self::on_modules(model, lora, &targets(model, lora)?))
    }

    /// The base model alone.
    pub fn none(model: &Architecture) -> Self {
        Self::on_modules(model, &LoraSpec::default(), &[])
    }

    fn on_modules(model: &Architecture, lora: &LoraSpec, modules: &[&Module]) -> Self {
        let targets = model.target_names(|module| modules.contains(&module));
        let mut layout = Self {
            layers: Vec::new(),
            targets,
            transposed: model.transposed,
            factors: Vec::new(),
            adapted: Vec::new(),
        };
        for layer in 0..model.layers() {
            let shapes = PerProjection::from_fn(|projection| layout.place(model, lora, modules, layer, projection));
            layout.layers.push(shapes);
        }
        layout
    }

    /// Appends a projection's As, then its Bs.
    fn place(
        &mut self,
        model: &Architecture,
        lora: &LoraSpec,
        targets: &[&Module],
        layer: usize,
        projection: Projection,
    ) -> LinearShape {
        let (inputs, rank) = (model.inputs(projection), lora.r);
        let scale = (lora.alpha / if lora.use_rslora { (rank as f64).sqrt() } else { rank as f64 }) as f32;
        let (mut modules, mut outputs) = (Vec::new(), 0);
        for module in &model.modules[projection] {
            if targets.contains(&module) {
                let path = model.layer_path(layer, module.path);
                let a = self.append(&path, true, [rank, inputs]);
                modules.push((path, a, outputs..outputs + module.outputs));
            }
            outputs += module.outputs;
        }
        let mut parts = Vec::new();
        for (path, a, outputs) in modules {
            let b = self.append(&path, false, [outputs.len(), rank]);
            parts.push(LoraPart { outputs: outputs.clone(), a_offset: a.start, b_offset: b.start });
            self.adapted.push(Adapted { path, inputs, outputs: outputs.len(), scale, a, b });
        }
        LinearShape {
            inputs,
            outputs,
            lora: (!parts.is_empty()).then_some(Lora { rank, scale, dropout: lora.dropout as f32, parts }),
            storage: Storage::Dense(model.stored),
            is_head: false,
        }
    }

    fn append(&mut self, path: &str, is_a: bool, shape: [usize; 2]) -> Range<usize> {
        let factor = Factor { name: peft::tensor_name(path, is_a), shape, offset: self.parameters(), is_a };
        let range = factor.range();
        self.factors.push(factor);
        range
    }

    /// With the layers' frozen weights kept as `quantization` says, or as a 4-bit checkpoint has them.
    pub fn quantized(mut self, model: &Architecture, quantization: Quantization) -> Self {
        for (layer, shapes) in self.layers.iter_mut().enumerate() {
            for projection in Projection::ALL {
                shapes[projection].storage = model.storage(layer, projection, quantization);
            }
        }
        self
    }

    /// Layer by layer, in the order that the modules run.
    pub fn adapted(&self) -> impl Iterator<Item = &Adapted> {
        self.adapted.iter()
    }

    pub fn parameters(&self) -> usize {
        self.factors.last().map_or(0, |factor| factor.range().end)
    }

    /// PEFT's start: A uniform within `1 / sqrt(inputs)`, and B zero.
    pub fn initial(&self, seed: u64) -> Vec<f32> {
        let mut values = vec![0.0; self.parameters()];
        for factor in self.factors.iter().filter(|factor| factor.is_a) {
            let (random, bound) = (Random::new(seed, &factor.name), (factor.shape[1] as f32).sqrt().recip());
            for (counter, value) in (0..).zip(&mut values[factor.range()]) {
                *value = bound * random.symmetric(counter);
            }
        }
        values
    }

    /// A vector from a file's tensors, which have this layout's names after `prefix`.
    pub fn read(&self, file: &TensorFile, prefix: &str) -> io::Result<Vec<f32>> {
        let mut values = Vec::with_capacity(self.parameters());
        for factor in &self.factors {
            values.extend(file.read(&format!("{prefix}{}", factor.name), &factor.shape)?.matrix().to_f32());
        }
        Ok(values)
    }

    /// A safetensors file of vectors in this layout, each under its prefix.
    pub fn serialize(&self, vectors: &[(&str, &[f32])]) -> io::Result<Vec<u8>> {
        tensors::serialize(vectors.iter().flat_map(|&(prefix, values)| {
            self.factors
                .iter()
                .map(move |factor| (format!("{prefix}{}", factor.name), factor.shape, &values[factor.range()]))
        }))
    }
}

fn targets<'a>(model: &'a Architecture, lora: &'a LoraSpec) -> Result<Vec<&'a Module>, Finding> {
    let TargetModules::Named(names) = &lora.target_modules else {
        return Ok(model.modules.0.iter().flatten().collect());
    };
    if let Some(unknown) = names.iter().find(|name| model.modules_named(name).next().is_none()) {
        let message = format!("the model has no module `{unknown}` to adapt");
        let remedy = format!("Use all-linear, or choose from {}.", model.target_names(|_| true).join(", "));
        return Err(Finding::error("unknown_target_module", message, remedy).param("lora.target_modules"));
    }
    Ok(names.iter().flat_map(|name| model.modules_named(name)).collect())
}
