//! `optimizer.pt`: the state of PyTorch's AdamW or of bitsandbytes', by each parameter's number.

use std::collections::BTreeMap;
use std::io;

use safetensors::Dtype;

use crate::adapter::{Adapted, AdapterLayout};
use crate::tensors::{Entry, Object, TorchFile};

/// Recent versions of bitsandbytes keep its tensors under this key.
const WRAPPER: &str = "__bnb_optimizer_quant_state__";
/// For each moment: its name in PyTorch, and in bitsandbytes with its code's and its scales'.
const MOMENTS: [[&str; 4]; 2] =
    [["exp_avg", "state1", "qmap1", "absmax1"], ["exp_avg_sq", "state2", "qmap2", "absmax2"]];
/// Of 8-bit moments: today's, and that of early versions.
const BLOCKS: [usize; 2] = [256, 2048];

pub struct Optimizer<'a> {
    pub moments: [Vec<f32>; 2],
    /// The settings of the adapter's parameters.
    pub group: Object<'a>,
    /// How many updates it has made.
    pub updates: Option<f64>,
    pub is_8_bit: bool,
}

fn refuse<T>(cause: &str) -> io::Result<T> {
    Err(io::Error::other(cause))
}

pub fn read<'a>(file: &'a TorchFile, layout: &AdapterLayout) -> io::Result<Optimizer<'a>> {
    let (Some(states), Some(groups)) = (file.root().get("state"), file.root().get("param_groups")) else {
        return refuse("it does not hold an optimizer's state");
    };
    let used: Vec<_> =
        groups.items().filter(|group| group.get("params").and_then(|ids| ids.item(0)).is_some()).collect();
    let &[group] = used.as_slice() else {
        return refuse("the adapter's parameters are not in one group, with one learning rate");
    };
    let states: BTreeMap<_, _> = states.entries().map(|(id, state)| (id.size(), State { file, state })).collect();
    let states: Vec<State> = states.into_values().collect();
    let mut modules: Vec<&Adapted> = layout.adapted().collect();
    if states.len() != 2 * modules.len() {
        return refuse(&format!("it holds {} parameters, and the adapter {}", states.len(), 2 * modules.len()));
    }

    // Parameters have no names here. They come as the model's class declares its modules, each A before its B. Classes
    // differ in that order (Phi-3 has its output before its queries), but never among modules of one shape.
    let mut moments = [(); 2].map(|()| vec![0.0; layout.parameters()]);
    for pair in states.chunks(2) {
        let shapes = [pair[0].moment(0)?.shape, pair[1].moment(0)?.shape];
        let fits = |module: &&Adapted| {
            let rank = module.a.len() / module.inputs;
            shapes == [[rank, module.inputs], [module.outputs, rank]]
        };
        let Some(module) = modules.iter().position(fits).map(|index| modules.remove(index)) else {
            return refuse(&format!("its parameters of the shapes {shapes:?} have no place in the adapter"));
        };
        for (state, range) in pair.iter().zip([&module.a, &module.b]) {
            for (which, moment) in moments.iter_mut().enumerate() {
                moment[range.clone()].copy_from_slice(&state.values(which, range.len())?);
            }
        }
    }
    if !moments[0].iter().all(|value| value.is_finite())
        || !moments[1].iter().all(|value| (0.0..=f32::MAX).contains(value))
    {
        return refuse("its moments are not finite, or their squares are negative");
    }
    let is_8_bit = states.iter().any(|state| state.tensor("qmap1").is_some());
    Ok(Optimizer { moments, group, updates: states[0].updates(), is_8_bit })
}

/// Of one parameter.
struct State<'a> {
    file: &'a TorchFile,
    state: Object<'a>,
}

impl State<'_> {
    fn tensor(&self, name: &str) -> Option<Entry> {
        self.file.entry(self.state.get(WRAPPER).unwrap_or(self.state).get(name)?)
    }

    fn floats(&self, name: &str) -> Option<Vec<f32>> {
        self.file.floats(&self.tensor(name)?).ok()
    }

    fn updates(&self) -> Option<f64> {
        self.state.get("step")?.number().or_else(|| Some((*self.floats("step")?.first()?).into()))
    }

    fn moment(&self, which: usize) -> io::Result<Entry> {
        let entry = MOMENTS[which][..2].iter().find_map(|name| self.tensor(name));
        entry.map_or_else(|| refuse("its optimizer is not the AdamW of PyTorch or of bitsandbytes"), Ok)
    }

    fn values(&self, which: usize, count: usize) -> io::Result<Vec<f32>> {
        let entry = self.moment(which)?;
        let values = if entry.dtype == Dtype::U8 {
            self.decode(which, (*self.file.bytes(&entry)?).as_ref())
        } else {
            self.file.floats(&entry).ok()
        };
        values.filter(|values| values.len() == count).map_or_else(|| refuse("a parameter's moments are not whole"), Ok)
    }

    /// By the file's own code, which has changed between versions.
    fn decode(&self, which: usize, codes: &[u8]) -> Option<Vec<f32>> {
        let [_, _, code, scales] = MOMENTS[which];
        let (code, scales) = (self.floats(code)?, self.floats(scales)?);
        let block = BLOCKS.into_iter().find(|&block| codes.len().div_ceil(block) == scales.len())?;
        codes
            .iter()
            .enumerate()
            .map(|(index, &byte)| Some(code.get(usize::from(byte))? * scales[index / block]))
            .collect()
    }
}
