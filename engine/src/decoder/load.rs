//! From a model's files to the device, one projection at a time.

use luthier_kernels::{
    Backend, Blocks, DType, HostMatrix, LinearId, LinearShape, LinearWeights, Matrix, Nf4Matrix, Nf4Scales, Place,
    Storage,
};
use luthier_spec::Finding;
use xxhash_rust::xxh3::Xxh3;

use super::embedding::Embedding;
use super::frozen::{Frozen, FrozenLayer, FrozenNorm, table_shape};
use crate::Result;
use crate::adapter::AdapterLayout;
use crate::model::{Architecture, Norms, PerProjection, Projection, Rotary, TensorSource};
use crate::tensors::Tensor;

impl Frozen {
    /// For sequences of up to `positions` tokens.
    pub fn load(
        backend: &mut dyn Backend,
        model: &Architecture,
        adapter: &AdapterLayout,
        source: &dyn TensorSource,
        positions: usize,
    ) -> Result<Self> {
        Self::load_planned(backend, model, adapter, source, positions, false)
    }

    /// The same, with the embedding where a plan wants it.
    pub fn load_planned(
        backend: &mut dyn Backend,
        model: &Architecture,
        adapter: &AdapterLayout,
        source: &dyn TensorSource,
        positions: usize,
        host_embedding: bool,
    ) -> Result<Self> {
        // Stored fingerprints depend on the order in which the tensors are read.
        let mut loader = Loader { backend, model, source, hash: Xxh3::new(), mean_row: Vec::new() };
        let (embedding, head) = loader.tables(host_embedding)?;
        let layers = (adapter.layers.iter().enumerate()).map(|(layer, shapes)| loader.layer(layer, shapes));
        let layers = layers.collect::<Result<_>>()?;
        Ok(Self {
            embedding,
            layers,
            final_norm: loader.norm(&model.final_norm_name())?,
            head,
            positions: model.names.positions.map(|name| loader.learned_positions(name, positions)).transpose()?,
            rope_tables: loader.rope_tables(&model.rotary, positions)?,
            window_rope_tables: loader.rope_tables(model.window_rotary.as_ref().unwrap_or(&Rotary::NONE), positions)?,
            slopes: model.slopes.as_ref().map(|slopes| loader.constant(slopes, 1)).transpose()?,
            lowest_adapted: Projection::ALL
                .into_iter()
                .find(|&projection| adapter.layers[0][projection].lora.is_some()),
            fingerprint: loader.hash.digest128(),
        })
    }
}

struct Loader<'a> {
    backend: &'a mut dyn Backend,
    model: &'a Architecture,
    source: &'a dyn TensorSource,
    hash: Xxh3,
    /// Empty, or what was taken out of every row of the embedding, for the learned positions to put back.
    mean_row: Vec<f32>,
}

impl Loader<'_> {
    /// `part` is `weight` or `bias`.
    fn name(&self, module: &str, part: &str) -> String {
        self.model.stored_name(&format!("{module}.{part}"), |name| self.source.contains(name))
    }

    fn has(&self, module: &str) -> bool {
        self.source.contains(&self.name(module, "weight"))
    }

    fn read(&mut self, module: &str, part: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.source.read(&self.name(module, part), shape)?;
        self.hash.update(tensor.matrix().bytes);
        Ok(tensor)
    }

    fn vector(&mut self, module: &str, part: &str, length: usize) -> Result<Vec<f32>> {
        Ok(self.read(module, part, &[length])?.matrix().to_f32())
    }

    /// The embedding and the head. As in transformers, a head that the files hold wins over the config's tie.
    fn tables(&mut self, host_embedding: bool) -> Result<(Embedding, LinearId)> {
        let (model, tied) = (self.model, self.model.tied_head);
        let (embedding, head, size) = (model.embedding_name(), model.head_name(), [model.vocabulary, model.width]);
        let table = self.read(if tied && !self.has(&embedding) { &head } else { &embedding }, "weight", &size)?;
        let own = (!tied || self.has(&head)).then(|| self.read(&head, "weight", &size)).transpose()?;
        let own = own.filter(|own| !tied || own.matrix().bytes != table.matrix().bytes);
        let bias = model.head_bias.then(|| self.vector(&head, "bias", model.vocabulary)).transpose()?;
        let act = self.backend.precision().activation();
        let is_rounded = table.matrix().dtype == DType::F32 && act != DType::F32;
        let table =
            if is_rounded && own.is_none() && model.names.positions.is_some() { self.centre(table) } else { table };
        let mut load = |table: Tensor, bias| {
            self.backend
                .load_linear(&table_shape(model), LinearWeights { blocks: Blocks::Float(&[table.matrix()]), bias })
        };
        Ok(match own {
            Some(own) if host_embedding => {
                (Embedding::Host(act, table.matrix().to_bytes(act).into_owned()), load(own, bias.as_deref())?)
            }
            Some(own) => (Embedding::Device(load(table, None)?), load(own, bias.as_deref())?),
            None => load(table, bias.as_deref()).map(|both| (Embedding::Device(both), both))?,
        })
    }

    /// GPT-2's rows have a large part in common, which meets the outliers of its last norm in logits of about -100. A
    /// softmax does not see that part, but 16 bits spend their precision on it.
    fn centre(&mut self, table: Tensor) -> Tensor {
        let HostMatrix { rows, cols, .. } = table.matrix();
        let mut values = table.matrix().to_f32();
        drop(table);
        self.mean_row = vec![0.0; cols];
        for row in values.chunks(cols) {
            self.mean_row.iter_mut().zip(row).for_each(|(mean, value)| *mean += value / rows as f32);
        }
        values.iter_mut().zip(self.mean_row.iter().cycle()).for_each(|(value, mean)| *value -= mean);
        Tensor::from_f32(rows, cols, &values)
    }

    fn learned_positions(&mut self, name: &str, positions: usize) -> Result<Matrix> {
        let Architecture { context, width, .. } = *self.model;
        let (table, rows) = (self.read(&self.model.path(name), "weight", &[context, width])?, positions.min(context));
        let mut values = table.matrix().slice_rows(0..rows).to_f32();
        values.iter_mut().zip(self.mean_row.iter().cycle()).for_each(|(value, mean)| *value += mean);
        self.constant(&values, rows)
    }

    fn rope_tables(&mut self, rotary: &Rotary, positions: usize) -> Result<Vec<Matrix>> {
        rotary.tables(positions).iter().map(|table| self.constant(table, positions)).collect()
    }

    fn layer(&mut self, layer: usize, shapes: &PerProjection<LinearShape>) -> Result<FrozenLayer> {
        let model = self.model;
        let (names, path) = (model.names, |name: &str| model.layer_path(layer, name));
        let mut linears = PerProjection([LinearId(0); 4]);
        for projection in Projection::ALL {
            linears[projection] = self.linear(layer, projection, &shapes[projection])?;
        }
        let attention_norm = self.norm(&path(names.attention_norm))?;
        let mlp_norm = names.mlp_norm.map_or(Ok(attention_norm), |name| self.norm(&path(name)))?;
        let head_norm = names.head_norms.map(|both| self.norm_weights(&both.map(path), model.head_size)).transpose()?;
        let outputs = names.output_norms.map(|both| self.norm_weights(&both.map(path), model.width)).transpose()?;
        let [attention_output_norm, mlp_output_norm] = [0..1, 1..2].map(|row| outputs.map(|both| both.slice_rows(row)));
        Ok(FrozenLayer { attention_norm, mlp_norm, head_norm, attention_output_norm, mlp_output_norm, linears })
    }

    fn linear(&mut self, layer: usize, projection: Projection, shape: &LinearShape) -> Result<LinearId> {
        let (mut floats, mut ready, mut bias) = (Vec::new(), Vec::new(), Vec::new());
        for module in &self.model.modules[projection] {
            let (path, size) = (self.model.layer_path(layer, module.path), [module.outputs, shape.inputs]);
            match (self.read_nf4(&path, size, shape.storage)?, shape.storage) {
                (Some(block), Storage::Dense(_)) => {
                    floats.push(Tensor::from_f32(block.rows, block.cols, &block.dequantize(0..block.rows)));
                }
                (Some(block), _) => ready.push(block),
                (None, _) if self.model.transposed => {
                    floats.push(self.read(&path, "weight", &[size[1], size[0]])?.transposed());
                }
                (None, _) => floats.push(self.read(&path, "weight", &size)?),
            }
            if module.bias {
                bias.extend(self.vector(&path, "bias", module.outputs)?);
            }
        }
        let floats: Vec<_> = floats.iter().map(Tensor::matrix).collect();
        let blocks = if ready.is_empty() { Blocks::Float(&floats) } else { Blocks::Nf4(&ready) };
        let bias = (!bias.is_empty()).then_some(bias.as_slice());
        Ok(self.backend.load_linear(shape, LinearWeights { blocks, bias })?)
    }

    /// A 4-bit checkpoint's weights for a module, unless it skips that module.
    fn read_nf4(&mut self, module: &str, size: [usize; 2], storage: Storage) -> Result<Option<Nf4Matrix>> {
        if self.model.ready_4bit.is_none() {
            return Ok(None);
        }
        let name = self.name(module, "weight");
        let block = self.source.read_nf4(&name, size)?;
        if !matches!(storage, Storage::Dense(_)) && block.as_ref().map(Nf4Matrix::storage) != Some(storage) {
            let message = format!("the tensor {name} is missing, or not quantized as quantization_config says");
            let remedy = "Download the model again, or name the unquantized one and set `quantization: nf4`.";
            return Err(Finding::error("invalid_weights", message, remedy).param("model").into());
        }
        if let Some(block) = &block {
            self.hash.update(&block.codes);
            match &block.scales {
                Nf4Scales::Plain(scales) => self.hash.update(bytemuck::cast_slice(scales)),
                Nf4Scales::Double { codes, group_scales, offset } => {
                    self.hash.update(codes);
                    self.hash.update(bytemuck::cast_slice(group_scales));
                    self.hash.update(&offset.to_le_bytes());
                }
            }
        }
        Ok(block)
    }

    fn norm(&mut self, module: &str) -> Result<FrozenNorm> {
        let width = self.model.width;
        let weight = self.norm_weights(&[module.into()], width)?;
        let bias = (self.model.norm == Norms::Layer { bias: true }).then(|| self.vector(module, "bias", width));
        Ok(FrozenNorm { weight, bias: bias.map(|bias| self.constant(&bias?, 1)).transpose()? })
    }

    /// f32 `[modules, length]`
    fn norm_weights(&mut self, modules: &[String], length: usize) -> Result<Matrix> {
        let mut values = Vec::new();
        for module in modules {
            values.extend(self.vector(module, "weight", length)?);
        }
        if self.model.norm == Norms::RmsFromZero {
            values.iter_mut().for_each(|value| *value += 1.0);
        }
        self.constant(&values, modules.len())
    }

    fn constant(&mut self, values: &[f32], rows: usize) -> Result<Matrix> {
        let buffer = self.backend.allocate(size_of_val(values), Place::Device)?;
        let matrix = Matrix::dense(buffer, 0, DType::F32, rows, values.len() / rows);
        self.backend.write(matrix, bytemuck::cast_slice(values))?;
        Ok(matrix)
    }
}
