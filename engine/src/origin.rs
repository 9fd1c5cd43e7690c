//! `resume_from`: another run's checkpoint, which a job takes its adapter, optimizer and step from.

use std::path::Path;

use luthier_spec::{Finding, LoraSpec, Optimizer};

use crate::adapter::{AdapterLayout, PeftAdapter};
use crate::checkpoint::{STATE, Snapshot, Verified};
use crate::identity::{Identity, WEIGHTS};
use crate::import::Foreign;
use crate::model::Architecture;
use crate::optimizer::{Learned, Moments, moment_format};
use crate::{Error, Prepared, Result};

pub enum Origin {
    Luthier(LoraSpec, Box<Snapshot>),
    Trainer(Box<Foreign>),
}

impl Origin {
    pub fn read(folder: &Path, model: &Architecture) -> Result<Self> {
        if !folder.join(STATE).exists() {
            return Ok(Self::Trainer(Box::new(Foreign::read(folder, model)?)));
        }
        let read = || {
            let checkpoint = Verified::open(folder)?;
            let lora = PeftAdapter::read(folder, model).map_err(|finding| finding.param("resume_from"))?.lora;
            let snapshot = checkpoint.load(&AdapterLayout::new(model, &lora)?)?;
            Ok(Self::Luthier(lora, Box::new(snapshot)))
        };
        read().map_err(|error| match error {
            // It has no earlier one to fall back on.
            Error::DamagedCheckpoint(_) => {
                let remedy = "Copy the checkpoint's whole folder again, or give another.";
                Finding::error("invalid_checkpoint", error.to_string(), remedy).param("resume_from").into()
            }
            error => error,
        })
    }

    pub fn lora(&self) -> &LoraSpec {
        match self {
            Self::Luthier(lora, _) => lora,
            Self::Trainer(foreign) => &foreign.adapter.lora,
        }
    }

    pub fn parameters(&self) -> &[f32] {
        match self {
            Self::Luthier(_, snapshot) => &snapshot.learned.parameters,
            Self::Trainer(foreign) => &foreign.adapter.parameters,
        }
    }

    pub fn step(&self) -> u64 {
        match self {
            Self::Luthier(_, snapshot) => snapshot.progress.metrics.step,
            Self::Trainer(foreign) => foreign.step,
        }
    }

    pub fn learned(&self, optimizer: Optimizer) -> Learned {
        let format = moment_format(optimizer);
        let moments = match self {
            Self::Luthier(_, snapshot) => snapshot.learned.moments.clone().converted(format),
            Self::Trainer(foreign) => Moments::encode(format, [&foreign.first_moment, &foreign.second_moment]),
        };
        Learned { parameters: self.parameters().to_vec(), moments }
    }

    /// For a DPO job without `init_adapter`, whose reference would be the base model.
    pub fn check_base_is_reference(&self) -> std::result::Result<(), Finding> {
        let (is_supervised, had_adapter) = match self {
            Self::Luthier(_, snapshot) => {
                (!snapshot.progress.identity.is_dpo(), snapshot.progress.identity.has_init_adapter())
            }
            Self::Trainer(foreign) => (foreign.is_supervised, false),
        };
        let (cause, remedy) = if is_supervised {
            ("is of a supervised run", "Give the folder as `init_adapter` instead of `resume_from`.")
        } else if had_adapter {
            ("was trained against a starting adapter", "Give that run's `init_adapter` too.")
        } else {
            return Ok(());
        };
        let message = format!("the checkpoint {cause}, and this job would take the base model as DPO's reference");
        Err(Finding::error("missing_reference", message, remedy).param("init_adapter"))
    }

    /// The checkpoint, if it was made with the same settings and data, so that training can go on bit for bit.
    pub fn of_same_job(&self, identity: &Identity) -> Option<&Snapshot> {
        let Self::Luthier(_, snapshot) = self else { return None };
        identity.changes_since_origin(&snapshot.progress.identity).is_empty().then_some(snapshot)
    }

    /// What is not as it was in the other run, as far as preflight can tell.
    pub fn warnings(&self, prepared: &Prepared) -> Vec<Finding> {
        match self {
            Self::Luthier(_, snapshot) => {
                let identity = Identity::new(prepared);
                let changes = identity.changes_since_origin(&snapshot.progress.identity);
                Vec::from_iter((!changes.is_empty()).then(|| changed(&changes.join(", "))))
            }
            Self::Trainer(foreign) => {
                foreign.warnings(&prepared.job.spec.hyperparameters, prepared.schedule.total_steps())
            }
        }
    }

    /// A warning if the other run had other weights. `identity` has this one's.
    pub fn other_weights(&self, identity: &Identity) -> Option<Finding> {
        let Self::Luthier(_, snapshot) = self else { return None };
        identity.changes_since(&snapshot.progress.identity).contains(&WEIGHTS).then(|| changed(WEIGHTS))
    }
}

fn changed(what: &str) -> Finding {
    let message = format!("{what} changed since the checkpoint, so this job will not end as its run would have");
    let remedy = "None is needed if that is meant: the adapter, the optimizer's moments and the step carry over.";
    Finding::warning("resumed_with_changes", message, remedy).param("resume_from")
}
