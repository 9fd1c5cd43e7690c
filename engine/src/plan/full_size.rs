//! Llama-3.1-8B's real step, through the real CUDA back end, on a card that does nothing but count its memory.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use luthier_cuda::{Address, Argument, Card, CudaBackend, CudaSizes, Driver, FunctionId, Matmul, Program, Region};
use luthier_data::InputFile;
use luthier_kernels::{DType, Error, Nf4Matrix, Nf4Scales, Place, Precision, Result, Sizes};
use luthier_spec::{Finding, JobSpec};
use serde_json::{Value, json};

use super::Planner;
use crate::model::TensorSource;
use crate::optimizer::Learned;
use crate::tensors::Tensor;
use crate::trainer::{Backward, Trainer, Update};
use crate::{Job, Prepared, TrainOptions, preflight};

const PAGE_BYTES: usize = 2 << 20;

/// Allocations of a megabyte or more take whole pages, as CUDA's do.
struct CountingCard {
    card: Card,
    /// Starts at what CUDA's context and libraries take.
    used: usize,
    peak: Rc<Cell<usize>>,
    products: Rc<Cell<usize>>,
    allocations: HashMap<Address, usize>,
    last_address: Address,
}

impl Driver for CountingCard {
    fn card(&self) -> &Card {
        &self.card
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.card.memory_bytes - self.used)
    }

    fn allocate(&mut self, bytes: usize, place: Place) -> Result<Address> {
        let grain = if bytes < PAGE_BYTES / 2 { 512 } else { PAGE_BYTES };
        let taken = if place == Place::Device { bytes.next_multiple_of(grain) } else { 0 };
        if taken > self.free_bytes()? {
            return Err(Error::OutOfMemory { requested_bytes: bytes });
        }
        self.used += taken;
        self.peak.set(self.peak.get().max(self.used));
        self.last_address += 1 << 40;
        self.allocations.insert(self.last_address, taken);
        Ok(self.last_address)
    }

    fn free(&mut self, address: Address) -> Result<()> {
        self.used -= self.allocations.remove(&address).unwrap();
        Ok(())
    }

    fn upload(&mut self, _: Region, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn download(&mut self, _: Region, _: &mut [u8]) -> Result<()> {
        Ok(())
    }

    fn copy(&mut self, _: Region, _: Region) -> Result<()> {
        Ok(())
    }

    fn zero(&mut self, _: Region) -> Result<()> {
        Ok(())
    }

    fn load(&mut self, programs: &[Program]) -> Result<Vec<FunctionId>> {
        Ok(programs.iter().flat_map(|program| &program.entries).map(|_| FunctionId(0)).collect())
    }

    fn launch(&mut self, _: FunctionId, grid: [u32; 3], _: &[Argument]) -> Result<()> {
        assert!(grid[0] < 1 << 31 && grid[1] < 1 << 16 && grid[2] < 1 << 16, "CUDA has no grid of {grid:?}");
        Ok(())
    }

    fn matmul(&mut self, _: &Matmul) -> Result<()> {
        self.products.set(self.products.get() + 1);
        Ok(())
    }

    fn mark(&mut self) -> Result<()> {
        Ok(())
    }

    fn take_marks(&mut self) -> Result<Vec<f64>> {
        Ok(Vec::new())
    }
}

/// Pages that are never written take no memory.
struct Zeros;

impl TensorSource for Zeros {
    fn contains(&self, _: &str) -> bool {
        true
    }

    fn read(&self, _: &str, shape: &[usize]) -> std::result::Result<Tensor, Finding> {
        let (elements, cols) = (shape.iter().product::<usize>(), shape[shape.len() - 1]);
        Ok(Tensor::new(DType::F16, elements / cols, cols, vec![0; 2 * elements]))
    }

    fn read_nf4(&self, _: &str, [rows, cols]: [usize; 2]) -> std::result::Result<Option<Nf4Matrix>, Finding> {
        let [codes, blocks, groups] = Nf4Matrix::lengths(rows * cols);
        let scales = Nf4Scales::Double { codes: vec![0; blocks], group_scales: vec![0.0; groups], offset: 0.0 };
        Ok(Some(Nf4Matrix { rows, cols, codes: vec![0; codes], scales }))
    }
}

/// Two rows with loss on every token, and every other setting at its default: rank 16 on all modules, f32 moments.
fn prepare(tokens: usize) -> Prepared {
    let (fixtures, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"), tempfile::tempdir().unwrap());
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(fixtures.join("llama").join(name), folder.path().join(name)).unwrap();
    }
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(fixtures.join("full-size/llama-3.1-8b.json")).unwrap()).unwrap();
    config["quantization_config"] =
        json!({"load_in_4bit": true, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": true});
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let rows = [3, 4].map(|token| json!({"input_ids": vec![token; tokens]}).to_string());
    std::fs::write(folder.path().join("rows.jsonl"), rows.join("\n")).unwrap();
    preflight(Job {
        spec: JobSpec::new("llama", "rows.jsonl"),
        model_dir: folder.path().into(),
        model_id: "llama".into(),
        model_revision: None,
        training_files: vec![InputFile::new(folder.path().join("rows.jsonl"), "rows.jsonl")],
        validation_files: Vec::new(),
        init_adapter: None,
        resume_from: None,
        token_cache: None,
        date: chrono::NaiveDate::default(),
    })
    .unwrap()
}

fn assert_trains(tokens: usize, memory_bytes: usize, host_bytes: usize) {
    let (prepared, peak, products) = (prepare(tokens), Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
    let driver = CountingCard {
        card: Card { name: "counting".into(), sm: 75, memory_bytes, multiprocessors: 40 },
        used: CudaSizes::typical(Precision::F16).overhead_bytes(),
        peak: peak.clone(),
        products: products.clone(),
        allocations: HashMap::new(),
        last_address: 0,
    };
    let backend = Box::new(CudaBackend::with_driver(Box::new(driver), Precision::F16).unwrap());
    let mut planner = Planner::new(backend.as_ref(), &prepared, &TrainOptions::default()).unwrap();
    planner.budget.host = super::pinnable(host_bytes);
    let plan = planner.choose(backend.as_ref(), None).unwrap();
    let planned = planner.footprint(backend.as_ref(), plan);

    let (Prepared { model, adapter, .. }, settings) = (&prepared, &prepared.job.spec.hyperparameters);
    let learned = Learned::start(vec![0.0; adapter.parameters()], settings.optimizer);
    let mut trainer =
        Trainer::load(backend, model, adapter, &Zeros, prepared.demand(), plan.host_embedding, learned).unwrap();
    trainer.set_plan(plan).unwrap();
    let passes = prepared.passes(1, plan.tokens_per_pass);
    trainer.run(&passes, Some(Backward { loss_scale: 1.0, dropout: None }), &mut || false).unwrap();
    trainer.update(Update { settings, step: 1, learning_rate: 1e-4, loss_scale: 1.0 }).unwrap();
    assert_eq!(trainer.scores(&passes).unwrap().total().targets, 2 * (tokens - 1));

    let [peak, planned_device, host] = [peak.get(), planned.device, planned.host].map(|bytes| bytes >> 20);
    println!("{tokens} tokens: peak {peak} MiB, planned {planned_device} MiB, host {host} MiB, {plan:?}");
    assert!(products.get() > 8 * model.layers() && planned_device < peak && peak <= memory_bytes >> 20);
}

#[test]
fn llama_8b_in_nf4_trains_2048_tokens_on_an_8_gb_card() {
    // Such cards offer from 7,800 MiB up.
    assert_trains(2048, 7800 << 20, 8 << 30);
}

#[test]
fn llama_8b_in_nf4_trains_48000_tokens_on_a_16_gb_card() {
    // A T4, the smallest, offers 15,095 MiB.
    assert_trains(48_000, 15_000 << 20, 32 << 30);
}
