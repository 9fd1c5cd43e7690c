//! A model, its adapter and the optimizer on one device.

use bytemuck::Pod;
use luthier_kernels::{AdamW, Backend, DType, Matrix, MomentFormat, Place};
use luthier_spec::Hyperparameters;

use crate::Result;
use crate::adapter::AdapterLayout;
use crate::decoder::{Bounds, Cache, Decoder, Dropout, Frozen, Gradient, Halt, Workspace};
use crate::model::{Architecture, TensorSource};
use crate::optimizer::{Learned, Moments};
use crate::pass::Pass;
use crate::plan::{Demand, Plan};
use crate::scores::{Score, Scores};

type Queued<T = ()> = std::result::Result<T, Halt>;

/// Asks for the gradient of the targets' mean loss.
#[derive(Clone, Copy)]
pub struct Backward {
    pub loss_scale: f32,
    pub dropout: Option<Dropout>,
}

/// One optimizer step's settings.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub settings: &'a Hyperparameters,
    pub step: u64,
    pub learning_rate: f64,
    pub loss_scale: f32,
}

pub struct Trainer<'a> {
    pub backend: Box<dyn Backend>,
    model: &'a Architecture,
    bounds: Bounds<'a>,
    frozen: Frozen,
    workspace: Option<Workspace>,
    /// For sample answers.
    cache: Option<Cache>,
    parameters: Matrix,
    /// Zero between steps.
    gradients: Matrix,
    moment_format: MomentFormat,
    moments: [Matrix; 2],
}

impl<'a> Trainer<'a> {
    /// `set_plan` must follow.
    pub fn load(
        mut backend: Box<dyn Backend>,
        model: &'a Architecture,
        adapter: &AdapterLayout,
        weights: &dyn TensorSource,
        demand: Demand,
        host_embedding: bool,
        learned: Learned,
    ) -> Result<Self> {
        let frozen =
            Frozen::load_planned(backend.as_mut(), model, adapter, weights, demand.positions(), host_embedding)?;
        let (count, moment_format) = (adapter.parameters(), learned.moments.format);
        let parameters = allocate_vector(backend.as_mut(), count)?;
        let gradients = allocate_vector(backend.as_mut(), count)?;
        backend.write(parameters, bytemuck::cast_slice(&learned.parameters))?;
        let [first, second] = learned.moments.words.map(|words| {
            let moment = moment_format.matrix(backend.allocate(moment_format.bytes(count), Place::Device)?, 0, count);
            backend.write(moment, bytemuck::cast_slice(&words)).map(|()| moment)
        });
        let moments = [first?, second?];
        let cache = (demand.cache_tokens > 0).then(|| Cache::allocate(backend.as_mut(), model, demand.cache_tokens));
        let cache = cache.transpose()?;
        let bounds = Bounds::new(backend.sizes(), model, &adapter.layers[0], demand.step_tokens);
        let workspace = None;
        Ok(Self { backend, model, bounds, frozen, workspace, cache, parameters, gradients, moment_format, moments })
    }

    pub fn weights_fingerprint(&self) -> u128 {
        self.frozen.fingerprint
    }

    /// Replaces the activations' memory, and forgets any step in progress.
    pub fn set_plan(&mut self, plan: Plan) -> luthier_kernels::Result<()> {
        if let Some(workspace) = self.workspace.take() {
            workspace.free(self.backend.as_mut())?;
        }
        self.workspace = Some(Workspace::allocate(self.backend.as_mut(), self.bounds, plan)?);
        self.use_own_adapter()
    }

    fn use_own_adapter(&mut self) -> luthier_kernels::Result<()> {
        self.backend.zero(self.gradients)?;
        self.backend.set_adapter(self.parameters)
    }

    fn results(&self) -> Matrix {
        self.workspace.as_ref().expect("a plan is set").results
    }

    fn decoder(&mut self, dropout: Option<Dropout>) -> (Decoder<'_>, &mut dyn Backend, Option<&mut Cache>) {
        let workspace = self.workspace.as_ref().expect("a plan is set");
        let decoder = Decoder { model: self.model, frozen: &self.frozen, workspace, dropout };
        (decoder, self.backend.as_mut(), self.cache.as_mut())
    }

    /// Each pass with the rows of the results that take its scores.
    fn slots<'p>(&self, passes: &'p [Pass]) -> impl Iterator<Item = (&'p Pass, Matrix)> + use<'p> {
        let (results, mut end) = (self.results(), 1);
        passes.iter().map(move |pass| {
            end += pass.targets.len();
            (pass, results.slice_rows(end - pass.targets.len()..end))
        })
    }

    /// Queues forward over `passes`, and backward if asked.
    pub fn run(&mut self, passes: &[Pass], backward: Option<Backward>, stop: &mut dyn FnMut() -> bool) -> Queued {
        let gradient = backward.map(|backward| Gradient {
            weight: backward.loss_scale / targets(passes) as f32,
            into: self.gradients,
            target_weights: None,
        });
        let mut slots = self.slots(passes);
        let (decoder, backend, _) = self.decoder(backward.and_then(|backward| backward.dropout));
        slots.try_for_each(|(pass, scores)| decoder.run(backend, pass, scores, gradient, stop))
    }

    /// Forward and backward for a loss that is no sum over targets. After each pass's forward, `weight` is given the
    /// scores so far and a row of that pass, and says how much the loss of that row's targets counts.
    pub fn run_weighted(
        &mut self,
        passes: &[Pass],
        loss_scale: f32,
        weight: impl Fn(&[Score], usize) -> f64,
        stop: &mut dyn FnMut() -> bool,
    ) -> Queued {
        let (slots, into, mut so_far) = (self.slots(passes), self.gradients, Scores::default());
        let (decoder, backend, _) = self.decoder(None);
        for (pass, scores) in slots {
            decoder.forward(backend, pass, scores, stop)?;
            so_far.add(pass, &read(backend, scores)?);
            let weights: Vec<_> =
                pass.target_rows.iter().map(|&row| weight(&so_far.rows, row as usize) as f32).collect();
            let gradient = Gradient { weight: loss_scale, into, target_weights: Some(&weights) };
            decoder.backward(backend, pass, scores, gradient, stop)?;
        }
        Ok(())
    }

    /// Queues forward under other parameters, or with none under the base model. They borrow the gradients' memory.
    pub fn run_under(&mut self, parameters: Option<&[f32]>, passes: &[Pass], stop: &mut dyn FnMut() -> bool) -> Queued {
        if let Some(parameters) = parameters {
            self.backend.write(self.gradients, bytemuck::cast_slice(parameters))?;
        }
        self.backend.set_adapter(self.gradients)?;
        self.run(passes, None, stop)?;
        Ok(self.use_own_adapter()?)
    }

    /// The logits after `tokens`, which begin a sequence or continue the last one.
    pub fn extend(&mut self, begins: bool, tokens: &[u32], stop: &mut dyn FnMut() -> bool) -> Queued<Vec<f32>> {
        let (decoder, backend, cache) = self.decoder(None);
        let cache = cache.expect("the demand has a cache");
        if begins {
            cache.clear();
        }
        decoder.extend(backend, cache, tokens, stop)
    }

    /// Queues the update from the gradients that a run left. It changes nothing if they are not finite.
    pub fn update(&mut self, update: Update) -> luthier_kernels::Result<()> {
        let Hyperparameters { weight_decay, max_grad_norm, .. } = *update.settings;
        self.backend.adamw(AdamW {
            parameters: self.parameters,
            gradients: self.gradients,
            moments: self.moment_format,
            first_moment: self.moments[0],
            second_moment: self.moments[1],
            norm: self.results().first_rows(1).slice_cols(0..1),
            step: update.step,
            learning_rate: update.learning_rate,
            beta1: 0.9,
            beta2: 0.999,
            epsilon: 1e-8,
            weight_decay,
            max_norm: if max_grad_norm > 0.0 { max_grad_norm as f32 } else { f32::INFINITY },
            unscale: update.loss_scale.recip(),
        })?;
        self.backend.set_adapter(self.parameters)
    }

    /// Waits for what is queued, and gives the scores of the `passes` last run.
    pub fn scores(&mut self, passes: &[Pass]) -> luthier_kernels::Result<Scores> {
        let results = self.results().first_rows(1 + targets(passes));
        let values: Vec<[f32; 2]> = read(self.backend.as_mut(), results)?;
        let (mut scores, mut first) = (Scores { rows: Vec::new(), grad_norm: values[0][0].into() }, 1);
        for pass in passes {
            scores.add(pass, &values[first..]);
            first += pass.targets.len();
        }
        Ok(scores)
    }

    pub fn learned(&mut self) -> Result<Learned> {
        let backend = self.backend.as_mut();
        let words = [read(backend, self.moments[0])?, read(backend, self.moments[1])?];
        let moments = Moments { format: self.moment_format, parameters: self.parameters.cols, words };
        Ok(Learned { parameters: read(backend, self.parameters)?, moments })
    }
}

/// f32 `[1, length]`, zeroed.
pub fn allocate_vector(backend: &mut dyn Backend, length: usize) -> luthier_kernels::Result<Matrix> {
    Ok(Matrix::dense(backend.allocate(size_of::<f32>() * length, Place::Device)?, 0, DType::F32, 1, length))
}

fn read<T: Pod>(backend: &mut dyn Backend, matrix: Matrix) -> luthier_kernels::Result<Vec<T>> {
    let mut values = vec![T::zeroed(); matrix.bytes() / size_of::<T>()];
    backend.read(matrix, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

fn targets(passes: &[Pass]) -> usize {
    passes.iter().map(|pass| pass.targets.len()).sum()
}
