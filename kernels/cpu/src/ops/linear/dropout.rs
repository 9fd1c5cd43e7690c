//! LoRA dropout. Each part has a mask `m` of its own, so its share of `dx` cannot join the frozen product:
//!
//! ```text
//! u = (m * x) (sA)^T     dA += du^T (m * x)     dx += m * (du A)
//! ```

use luthier_kernels::{Lora, Mask};

use crate::grid::{Grid, GridMut};
use crate::pack::STRIP;
use crate::simd::{Element, Simd, Word, vectors};

/// The masks of one operation.
#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    pub lora: &'a Lora,
    /// `[T, 1]`
    pub keys: Grid<'a, Word>,
}

impl Dropout<'_> {
    /// `to = m * from`, plus what it held if `ADD`. Both are the window of `[T, K]` that starts at `corner`.
    #[inline(always)]
    pub fn apply<V: Simd, F: Element, T: Element, const ADD: bool>(
        self,
        part: usize,
        corner: [usize; 2],
        from: Grid<F>,
        mut to: GridMut<T>,
    ) {
        let (mask, [first_token, first_feature]) = (Mask::new(self.lora, &self.lora.parts[part]), corner);
        for row in 0..from.rows() {
            let row_key = mask.row_key(self.keys.row(first_token + row)[0]);
            for (index, (from, to)) in from.row(row).chunks(STRIP).zip(to.row(row).chunks_mut(STRIP)).enumerate() {
                let first_pair = ((first_feature + index * STRIP) / 2) as u32;
                let mut factors = [[0.0; 2]; STRIP / 2];
                for (pair, factors) in factors.iter_mut().enumerate() {
                    let [first, second] = mask.keeps_pair(row_key, first_pair.wrapping_add(pair as u32));
                    *factors = [if first { mask.scale } else { 0.0 }, if second { mask.scale } else { 0.0 }];
                }
                for at in vectors::<V>(from.len()) {
                    let masked = V::load(&from[at..]) * V::load(&factors.as_flattened()[at..]);
                    if ADD { masked + V::load(&to[at..]) } else { masked }.store(&mut to[at..]);
                }
            }
        }
    }
}
