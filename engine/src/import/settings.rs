//! How the Trainer's run was set up, as far as its checkpoint tells, and where a job departs from that.

use luthier_spec::{Finding, Hyperparameters, Optimizer};

use super::{TrainerState, optimizer};
use crate::learning_rate::learning_rate;
use crate::tensors::Object;

/// PyTorch's, which Luthier always uses.
const ADAM: [(&str, f64); 3] = [("adam_beta1", 0.9), ("adam_beta2", 0.999), ("adam_epsilon", 1e-8)];

pub struct Settings {
    total_steps: Option<f64>,
    batch_size: Option<f64>,
    peak_rate: Option<f64>,
    /// Of the step after the checkpoint.
    next_rate: Option<f64>,
    scheduler: Option<String>,
    weight_decay: Option<f64>,
    max_grad_norm: Option<f64>,
    adam: [Option<f64>; 3],
    updates: Option<f64>,
    is_8_bit: bool,
}

impl Settings {
    /// `arguments` are the attributes of its `TrainingArguments`.
    pub fn new(state: &TrainerState, optimizer: &optimizer::Optimizer, arguments: Option<Object>) -> Self {
        let argument = |name| arguments?.get(name);
        let setting = |name| optimizer.group.get(name)?.number();
        let beta = |index| optimizer.group.get("betas")?.item(index)?.number();
        let processes = argument("distributed_state").and_then(|state| state.state()?.get("num_processes")?.number());
        let gpus = argument("_n_gpu").and_then(Object::number).unwrap_or(1.0).max(1.0);
        let per_device = ["per_device_train_batch_size", "gradient_accumulation_steps"].map(argument);
        let rows: Option<f64> = per_device.into_iter().map(|factor| factor?.number()).product();
        Self {
            total_steps: state.max_steps.map(|steps| steps as f64),
            batch_size: rows.map(|rows| rows * gpus * processes.unwrap_or(1.0)),
            peak_rate: setting("initial_lr"),
            next_rate: setting("lr"),
            scheduler: argument("lr_scheduler_type").and_then(|kind| Some(kind.call()?.1.item(0)?.text()?.into())),
            weight_decay: setting("weight_decay"),
            max_grad_norm: argument("max_grad_norm").and_then(Object::number),
            adam: [beta(0), beta(1), setting("eps")],
            updates: optimizer.updates,
            is_8_bit: optimizer.is_8_bit,
        }
    }

    pub fn differences(&self, job: &Hyperparameters, step: u64, total_steps: u64) -> Vec<Finding> {
        let unlike = |theirs: Option<f64>, ours: f64| theirs.filter(|theirs| (theirs - ours).abs() > 1e-6 * ours.abs());
        let mut warnings = Vec::new();

        let settings = [
            ("max_steps", self.total_steps, total_steps as f64),
            ("batch_size", self.batch_size, job.batch_size as f64),
            ("learning_rate", self.peak_rate, job.learning_rate),
            ("weight_decay", self.weight_decay, job.weight_decay),
            ("max_grad_norm", self.max_grad_norm, job.max_grad_norm),
        ];
        let to_paste = |(name, theirs, ours)| Some(format!("{name}: {}", unlike(theirs, ours)?));
        let mut changed: Vec<String> = settings.into_iter().filter_map(to_paste).collect();
        if self.is_8_bit && job.optimizer != Optimizer::Adamw8bit {
            changed.push("optimizer: adamw_8bit".into());
        }
        if !changed.is_empty() {
            let remedy = format!("To go on as it would have, set under hyperparameters: {{{}}}.", changed.join(", "));
            warnings.push(Finding::warning("settings_differ", "the Trainer's run had other settings", remedy));
        }

        let ours = learning_rate(job, (step + 1).min(total_steps), total_steps);
        if let Some(theirs) = unlike(self.next_rate, ours) {
            let schedule = self.scheduler.as_deref().map_or(String::new(), |kind| format!(" {kind}"));
            let message = format!(
                "the learning rate goes on at {ours:.3e}, where the Trainer's{schedule} schedule had {theirs:.3e}"
            );
            let remedy = "For its curve, give its learning_rate, lr_scheduler, warmup_steps and max_steps.";
            warnings.push(Finding::warning("schedule_differs", message, remedy));
        }

        let own = |((name, ours), theirs)| Some(format!("{name} was {} and is {ours}", unlike(theirs, ours)?));
        let mut lost: Vec<String> = ADAM.into_iter().zip(self.adam).filter_map(own).collect();
        lost.extend(
            unlike(self.updates, step as f64)
                .map(|updates| format!("it had made {updates} updates, and its bias correction now counts {step}")),
        );
        if !lost.is_empty() {
            let message = format!("some of the optimizer cannot be carried over: {}", lost.join("; "));
            warnings.push(Finding::warning("optimizer_differs", message, "Watch the loss of the first steps."));
        }
        warnings
    }
}
