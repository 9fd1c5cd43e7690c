//! A real card as a [`Driver`]. All of the crate's `unsafe` is in here.

mod blas;
mod compiler;
mod cublaslt;
mod discovery;
mod handles;
mod module;
mod session;
mod staging;
mod system;

use std::collections::HashMap;
use std::env;

use luthier_kernels::{Error, Place, Result};

use self::blas::Blas;
pub use self::compiler::Compiler;
pub use self::discovery::Library;
use self::handles::{Allocation, Context, Event, Stream};
use self::module::{Function, Module};
use self::staging::Staging;
use crate::{Address, Argument, Card, Driver, FunctionId, Matmul, Program, Region, shared_limit};

/// An allowance for the context, whose size varies with the card and the driver.
const CONTEXT_BYTES: usize = 512 << 20;
/// What an idle card's total overstates the free bytes of an open [`Device`] by.
pub const OVERHEAD_BYTES: usize = CONTEXT_BYTES + session::WORKSPACE_BYTES + system::HEADROOM_BYTES;

/// The driver, NVRTC and cuBLASLt.
pub fn libraries() -> Vec<Library> {
    let driver = system::driver_version().map(|[major, minor]| format!("CUDA {major}.{minor}"));
    let missing = "no driver is installed. In a container, pass `--gpus all`";
    let driver = Library { name: "NVIDIA driver", found: driver.ok_or_else(|| missing.to_owned()) };
    vec![driver, compiler::library(), cublaslt::library()]
}

/// Every NVIDIA card, by ordinal, as [`CudaBackend::open`](crate::CudaBackend::open) will treat it. It is empty without
/// a driver or a card, and an error if none can be used.
pub fn cards() -> Result<Vec<Card>> {
    system::cards()?.into_iter().map(|card| Ok(Card { sm: forced_path()?.unwrap_or(card.sm), ..card })).collect()
}

/// The compute capability whose code path the environment asks for.
pub fn forced_path() -> Result<Option<u32>> {
    const VARIABLE: &str = "LUTHIER_CUDA_PATH_SM";
    let Some(value) = env::var_os(VARIABLE) else { return Ok(None) };
    let refusal = || Error::Unsupported(format!("{VARIABLE} is {value:?}: set it to a number such as 75, or unset it"));
    value.to_str().and_then(|value| value.parse().ok()).map(Some).ok_or_else(refusal)
}

/// The fields are dropped in this order, so the context outlives all that is in it.
pub struct Device {
    card: Card,
    overlap_launches: bool,
    compiler: Compiler,
    blas: Blas,
    staging: Staging,
    marks: Vec<Event>,
    functions: Vec<Function>,
    modules: Vec<Module>,
    allocations: HashMap<Address, Allocation>,
    stream: Stream,
    context: Context,
}

impl Device {
    pub fn open(ordinal: usize, path_sm: Option<u32>) -> Result<Self> {
        let cards = system::cards()?;
        let real = cards.get(ordinal).ok_or_else(|| {
            Error::Unsupported(format!(
                "there is no cuda:{ordinal} among the {} NVIDIA cards in sight: `luthier doctor` says what was found",
                cards.len()
            ))
        })?;
        let card = Card { sm: path_sm.unwrap_or(real.sm), ..real.clone() };
        if card.sm > real.sm || shared_limit(card.sm) > shared_limit(real.sm) {
            let problem = format!("{} cannot run the code path of sm_{}: force 75, or none", real.name, card.sm);
            return Err(Error::Unsupported(problem));
        }
        card.check(card.fastest_precision())?;

        let compiler = Compiler::new(real.sm, card.sm)?;
        let context = Context::open(system::handle(ordinal)?)?;
        Ok(Self {
            overlap_launches: card.sm >= 90 && env::var_os("LUTHIER_CUDA_NO_OVERLAP").is_none(),
            card,
            compiler,
            blas: Blas::new()?,
            staging: Staging::new()?,
            marks: Vec::new(),
            functions: Vec::new(),
            modules: Vec::new(),
            stream: Stream::new()?,
            allocations: HashMap::new(),
            context,
        })
    }

    fn wait(&self) -> Result<()> {
        self.context.enter()?;
        self.stream.wait()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // A card that has failed runs nothing more, so its memory can go all the same.
        let _ = self.wait();
    }
}

impl Driver for Device {
    fn card(&self) -> &Card {
        &self.card
    }

    fn free_bytes(&self) -> Result<usize> {
        self.context.enter()?;
        system::free_bytes()
    }

    fn allocate(&mut self, bytes: usize, place: Place) -> Result<Address> {
        self.context.enter()?;
        let allocation = Allocation::new(bytes, place)?;
        let address = allocation.address;
        self.allocations.insert(address, allocation);
        Ok(address)
    }

    fn free(&mut self, address: Address) -> Result<()> {
        self.wait()?;
        self.allocations.remove(&address).expect("the address is an allocation's");
        Ok(())
    }

    fn upload(&mut self, to: Region, bytes: &[u8]) -> Result<()> {
        self.context.enter()?;
        self.staging.upload(&self.stream, to, bytes)
    }

    fn download(&mut self, from: Region, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), from.rows * from.row_bytes);
        self.context.enter()?;
        // SAFETY: `bytes` has the region's size, and stays borrowed until the stream is idle.
        unsafe { self.stream.copy(from, from.packed_at(bytes.as_mut_ptr())) }?;
        self.stream.wait()
    }

    fn copy(&mut self, from: Region, to: Region) -> Result<()> {
        self.context.enter()?;
        // SAFETY: host memory here is an allocation's, which only the stream touches and `free` waits for.
        unsafe { self.stream.copy(from, to) }
    }

    fn zero(&mut self, to: Region) -> Result<()> {
        self.context.enter()?;
        self.stream.zero(to)
    }

    fn load(&mut self, programs: &[Program]) -> Result<Vec<FunctionId>> {
        self.context.enter()?;
        let first = self.functions.len();
        for (program, cubin) in programs.iter().zip(self.compiler.compile(programs)?) {
            let module = Module::load(&cubin)?;
            let functions = program.entries.iter().map(|&entry| module.function(entry)).collect::<Result<Vec<_>>>()?;
            self.functions.extend(functions);
            self.modules.push(module);
        }
        Ok((first..self.functions.len()).map(FunctionId).collect())
    }

    fn launch(&mut self, function: FunctionId, grid: [u32; 3], arguments: &[Argument]) -> Result<()> {
        self.context.enter()?;
        self.functions[function.0].launch(&self.stream, grid, arguments, self.overlap_launches)
    }

    fn matmul(&mut self, product: &Matmul) -> Result<()> {
        self.context.enter()?;
        self.blas.matmul(product, &self.stream)
    }

    fn prepare(&mut self, products: &[Matmul]) -> Result<()> {
        self.context.enter()?;
        self.blas.prepare(products, &self.context, &self.stream)
    }

    fn mark(&mut self) -> Result<()> {
        self.context.enter()?;
        self.marks.push(Event::record(&self.stream)?);
        Ok(())
    }

    fn take_marks(&mut self) -> Result<Vec<f64>> {
        self.wait()?;
        let marks = std::mem::take(&mut self.marks);
        // The driver gives an interval as an f32, so the short ones are taken and added up here.
        let mut seconds = 0.0;
        let earlier = marks.first().into_iter().chain(&marks);
        let times = marks.iter().zip(earlier).map(|(mark, earlier)| {
            seconds += mark.seconds_since(earlier)?;
            Ok(seconds)
        });
        times.collect()
    }
}
