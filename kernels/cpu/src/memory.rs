//! Memory from the operating system. It is zero at first, and becomes resident only when touched.

use bytemuck::Pod;
use luthier_kernels::{BufferId, DType, Error, Matrix, Result};
use memmap2::{MmapMut, MmapRaw};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::grid::{Grid, GridMut};
use crate::simd::{CACHE_LINE, Element, Word};

pub struct Pages(MmapRaw);

impl Pages {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory { requested_bytes: bytes })?;
        // Only a hint: without huge pages, strided access just misses the TLB more.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map.into()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is private, and borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr(), self.len()) }
    }
}

/// Hands out consecutive pieces of some memory, each starting on a cache line and holding whatever it held.
pub struct Scratch<'a>(pub &'a mut [u8]);

impl<'a> Scratch<'a> {
    /// What [`Scratch::grid`] takes.
    pub fn bytes<T>(rows: usize, cols: usize) -> usize {
        (rows * cols * size_of::<T>()).next_multiple_of(CACHE_LINE)
    }

    pub fn slice<T: Pod>(&mut self, len: usize) -> &'a mut [T] {
        let piece = self.0.split_off_mut(..Self::bytes::<T>(1, len)).expect("scratch memory was sized for this");
        &mut bytemuck::cast_slice_mut(piece)[..len]
    }

    pub fn grid<T: Pod>(&mut self, rows: usize, cols: usize) -> GridMut<'a, T> {
        GridMut::dense(self.slice(rows * cols), cols)
    }
}

/// Memory that is never freed piece by piece, so that small layers share huge pages.
#[derive(Default)]
pub struct Arena {
    chunks: Vec<Pages>,
    taken_of_last: usize,
}

impl Arena {
    const CHUNK: usize = 128 << 20;

    /// # Safety
    /// The result is not used after the arena is dropped.
    pub unsafe fn take(&mut self, bytes: usize) -> Result<Scratch<'static>> {
        assert!(bytes.is_multiple_of(CACHE_LINE));
        if self.chunks.last().is_none_or(|last| last.len() - self.taken_of_last < bytes) {
            self.chunks.push(Pages::new(bytes.max(Self::CHUNK))?);
            self.taken_of_last = 0;
        }
        let start = self.chunks[self.chunks.len() - 1].0.as_mut_ptr().wrapping_add(self.taken_of_last);
        self.taken_of_last += bytes;
        // SAFETY: these bytes are within the chunk, which stays mapped, and are handed out once.
        Ok(Scratch(unsafe { std::slice::from_raw_parts_mut(start, bytes) }))
    }
}

/// The caller's buffers. Every operand is checked against its buffer's bounds;
/// that an operation's operands do not overlap is the contract of `Backend`.
#[derive(Default)]
pub struct Buffers(Vec<Option<Pages>>);

impl Buffers {
    pub fn allocate(&mut self, bytes: usize) -> Result<BufferId> {
        self.0.push(Some(Pages::new(bytes)?));
        Ok(BufferId(self.0.len() - 1))
    }

    pub fn free(&mut self, buffer: BufferId) {
        self.0[buffer.0].take().expect("the buffer was already freed");
    }

    pub fn input<E: Element>(&self, matrix: Matrix, shape: [usize; 2]) -> Grid<'_, E> {
        self.typed(matrix, E::DTYPE, shape)
    }

    pub fn output<E: Element>(&self, matrix: Matrix, shape: [usize; 2]) -> GridMut<'_, E> {
        // SAFETY: an output overlaps no other operand.
        unsafe { GridMut::from_grid(self.input(matrix, shape)) }
    }

    /// A column of words.
    pub fn words(&self, matrix: Matrix, rows: usize) -> Grid<'_, Word> {
        self.typed(matrix, DType::U32, [rows, 1])
    }

    /// A column of indices.
    pub fn indices(&self, matrix: Matrix, rows: usize) -> impl Fn(usize) -> usize + Copy + Sync {
        let column = self.words(matrix, rows);
        move |row| column.row(row)[0] as usize
    }

    /// The rows as bytes.
    pub fn raw_input(&self, matrix: Matrix) -> Grid<'_, u8> {
        self.view(matrix)
    }

    pub fn raw_output(&self, matrix: Matrix) -> GridMut<'_, u8> {
        // SAFETY: an output overlaps no other operand.
        unsafe { GridMut::from_grid(self.view(matrix)) }
    }

    fn typed<T: Pod>(&self, matrix: Matrix, dtype: DType, shape: [usize; 2]) -> Grid<'_, T> {
        assert!(matrix.dtype == dtype && [matrix.rows, matrix.cols] == shape, "{matrix:?} is not {dtype:?} {shape:?}");
        self.view(matrix)
    }

    fn view<T: Pod>(&self, matrix: Matrix) -> Grid<'_, T> {
        let pages = self.0[matrix.buffer.0].as_ref().expect("the buffer was freed");
        let size = matrix.dtype.size();
        let aligned = matrix.offset.is_multiple_of(size) && (matrix.rows == 1 || matrix.cols <= matrix.stride);
        assert!(aligned && matrix.span().end <= pages.len(), "{matrix:?} does not fit {} bytes", pages.len());
        let (start, scale) = (pages.0.as_mut_ptr().wrapping_add(matrix.offset), size / size_of::<T>());
        // SAFETY: the matrix is aligned and within its buffer, and no other operand that is written overlaps it.
        unsafe { Grid::from_raw(start.cast(), matrix.rows, matrix.cols * scale, matrix.stride * scale) }
    }
}

/// The machine's memory, within the limit of this process's control group.
pub fn total_memory() -> usize {
    least_of(System::total_memory, |group| group.total_memory)
}

/// What this process can still take of that.
pub fn available_memory() -> usize {
    // A group's own count of free memory treats the file cache as taken, though the kernel would give it up.
    least_of(System::available_memory, |group| group.total_memory.saturating_sub(group.rss))
}

fn least_of(machine: fn(&System) -> u64, group: fn(sysinfo::CGroupLimits) -> u64) -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let own = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    own.into_iter().chain(system.cgroup_limits()).map(group).fold(machine(&system), u64::min) as usize
}
