//! The base model with the adapter added in, one tensor at a time.

use std::collections::HashMap;
use std::path::Path;

use luthier_spec::Finding;
use rayon::prelude::*;

use crate::adapter::{Adapted, AdapterLayout};
use crate::model::{Architecture, ModelFiles, TensorSource};
use crate::tensors::Tensor;

pub struct Merged<'a> {
    pub model_dir: &'a Path,
    pub model: &'a Architecture,
    pub files: ModelFiles,
    /// By the name of the weight in the files.
    adapted: HashMap<String, &'a Adapted>,
    parameters: &'a [f32],
}

impl<'a> Merged<'a> {
    pub fn open(
        model_dir: &'a Path,
        model: &'a Architecture,
        layout: &'a AdapterLayout,
        parameters: &'a [f32],
    ) -> Result<Self, Finding> {
        let mut merged = Self { model_dir, model, files: ModelFiles::open(model_dir)?, adapted: [].into(), parameters };
        for module in layout.adapted() {
            let name = merged.stored_name(&format!("{}.weight", module.path));
            if !merged.files.contains(&name) {
                // Gives the error for a missing tensor, where a merge would pass its adapter over.
                merged.files.read_bytes(&name)?;
            }
            merged.adapted.insert(name, module);
        }
        Ok(merged)
    }

    pub fn stored_name(&self, name: &str) -> String {
        self.model.stored_name(name, |name| self.files.contains(name))
    }

    pub fn is_adapted(&self, name: &str) -> bool {
        self.adapted.contains_key(name)
    }

    /// The tensor of this stored name, as a dense model's files would hold it. An adapted one is in f32.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor, Finding> {
        let Some(&module) = self.adapted.get(name) else { return self.dense(name, shape) };
        let Adapted { inputs, outputs, .. } = *module;
        let weight = if self.model.transposed {
            self.dense(name, &[inputs, outputs])?.transposed()
        } else {
            self.dense(name, &[outputs, inputs])?
        };
        let mut values = weight.matrix().to_f32();
        drop(weight);
        add_product(&mut values, &self.parameters[module.a.clone()], &self.parameters[module.b.clone()], module);
        let sum = Tensor::from_f32(outputs, inputs, &values);
        Ok(if self.model.transposed { sum.transposed() } else { sum })
    }

    /// bitsandbytes turns a transposed weight the usual way round before it quantizes.
    fn dense(&self, name: &str, shape: &[usize]) -> Result<Tensor, Finding> {
        match *shape {
            [inputs, outputs] if self.model.transposed && self.files.read_nf4(name, [outputs, inputs])?.is_some() => {
                Ok(self.files.read(name, &[outputs, inputs])?.transposed())
            }
            _ => self.files.read(name, shape),
        }
    }
}

/// `weight += scale * b * a`. The product is summed first, so that it is rounded to the weight's size only once.
fn add_product(weight: &mut [f32], a: &[f32], b: &[f32], module: &Adapted) {
    let rows = weight.par_chunks_mut(module.inputs).zip(b.par_chunks(b.len() / module.outputs));
    rows.for_each_init(
        || vec![0.0f32; module.inputs],
        |product, (row, b_row)| {
            product.fill(0.0);
            for (factor, a_row) in b_row.iter().zip(a.chunks(module.inputs)) {
                product.iter_mut().zip(a_row).for_each(|(sum, value)| *sum += factor * value);
            }
            row.iter_mut().zip(&*product).for_each(|(value, sum)| *value += module.scale * sum);
        },
    );
}
