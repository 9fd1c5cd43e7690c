//! A pass's indices on the device.

use luthier_kernels::{Backend, DType, Mask, Matrix, Result, Targets};

use super::Dropout;
use crate::pass::Pass;

#[derive(Clone, Copy)]
pub(super) struct Inputs {
    pub tokens: Matrix,
    pub predictors: Matrix,
    pub targets: Targets,
    pub target_weights: Option<Matrix>,
    /// Dropout's, for every token and for the predictors.
    pub keys: Option<Matrix>,
    pub predictor_keys: Option<Matrix>,
}

impl Inputs {
    /// The most words that `upload` writes.
    pub fn words(tokens: usize, targets: usize) -> usize {
        5 * tokens + 1 + 2 * targets
    }

    /// In one write to `room`, a u32 column.
    pub fn upload(
        backend: &mut dyn Backend,
        room: Matrix,
        pass: &Pass,
        dropout: Option<Dropout>,
        target_weights: Option<&[f32]>,
    ) -> Result<Self> {
        let mut words: Vec<u32> = Vec::new();
        let mut place = |list: &[u32]| {
            words.extend(list);
            room.slice_rows(words.len() - list.len()..words.len())
        };
        let keys = dropout.map(|Dropout { seed, step }| -> Vec<u32> {
            let places = pass.rows.iter().zip(&pass.tree.positions);
            places.map(|(&row, &position)| Mask::token_key(seed, step, row as usize, position)).collect()
        });
        let at_predictors = |keys: &Vec<u32>| Vec::from_iter(pass.predictors.iter().map(|&at| keys[at as usize]));
        let inputs = Self {
            tokens: place(&pass.tokens),
            predictors: place(&pass.predictors),
            targets: Targets { starts: place(&pass.target_starts), tokens: place(&pass.targets) },
            keys: keys.as_deref().map(&mut place),
            predictor_keys: keys.as_ref().map(|keys| place(&at_predictors(keys))),
            target_weights: target_weights
                .map(|weights| Matrix { dtype: DType::F32, ..place(bytemuck::cast_slice(weights)) }),
        };
        backend.write(room.first_rows(words.len()), bytemuck::cast_slice(&words))?;
        Ok(inputs)
    }
}
