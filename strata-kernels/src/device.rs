//! A processor and a queue of work for it.
//!
//! On a GPU, work is queued and runs in order. On the CPU it has run by the time a call returns.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use cudarc::driver::result;
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::context::{Context, Mark};
use crate::gpu::{Gpu, Graph};
use crate::threads::parallel;
use crate::{Buffer, Error, GpuInfo, Op, Result};

/// The CPU or one GPU. Clones share the queue.
#[derive(Clone)]
pub struct Device {
    pub(crate) backend: Backend,
    /// What is left of a [`Self::limited_cpu`]'s memory.
    pub(crate) free_bytes: Option<Arc<AtomicUsize>>,
    /// What it and its other queues have pinned.
    pub(crate) pinned_bytes: Arc<AtomicUsize>,
}

#[derive(Clone)]
pub(crate) enum Backend {
    Cpu(Arc<ThreadPool>),
    Gpu(Arc<Gpu>),
}

impl Device {
    /// The CPU, with that many threads. Zero asks for as many as the process may use.
    pub fn cpu(threads: usize) -> Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("strata-cpu-{index}"));
        let pool = pool.build().map_err(|error| Error::Threads(error.to_string()))?;
        Ok(Self { backend: Backend::Cpu(Arc::new(pool)), free_bytes: None, pinned_bytes: Arc::default() })
    }

    /// The CPU, with so many bytes that it treats as a GPU does its own memory: [`Self::allocate`] gives out no more,
    /// and [`Self::free_memory`] tells what is left. What it [pins](Self::pin) has another address for operations than
    /// for the host, as under WSL2. Code that manages a GPU's memory can be tested on it.
    pub fn limited_cpu(threads: usize, memory: usize) -> Result<Self> {
        Ok(Self { free_bytes: Some(Arc::new(memory.into())), ..Self::cpu(threads)? })
    }

    /// One of [`gpus`](crate::gpus). Each call makes a queue of its own; the queues of a GPU share its memory.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Gpu::open(ordinal, Context::primary).map(Self::on)
    }

    /// Like [`Self::cuda`], but in a CUDA context of its own, as a second card would be. Code for several GPUs can be
    /// tested on one with it.
    pub fn cuda_apart(ordinal: usize) -> Result<Self> {
        Gpu::open(ordinal, Context::apart).map(Self::on)
    }

    /// `count` devices that each run on so many of this GPU's multiprocessors, and on none of another's. They imitate
    /// smaller cards, but share the memory, the caches and the link of [`Self::cuda`]. The driver may round the number up.
    pub fn partitions(&self, count: usize, multiprocessors: u32) -> Result<Vec<Self>> {
        let gpu = self.queue().ok_or(Error::NoMultiprocessors)?;
        Ok(gpu.partitions(count, multiprocessors)?.into_iter().map(Self::on).collect())
    }

    fn on(gpu: Gpu) -> Self {
        Self { backend: Backend::Gpu(Arc::new(gpu)), free_bytes: None, pinned_bytes: Arc::default() }
    }

    /// Another queue on the same processor, context and partition, for copies that overlap this one's work.
    pub fn second_queue(&self) -> Result<Self> {
        let Some(gpu) = self.queue() else { return Ok(self.clone()) };
        Ok(Self { pinned_bytes: self.pinned_bytes.clone(), ..Self::on(gpu.second_queue()?) })
    }

    /// The GPU's description, or `None` on the CPU.
    pub fn gpu(&self) -> Option<&GpuInfo> {
        self.queue().map(|gpu| &gpu.info)
    }

    /// The compute capability that the GPU's kernels were compiled for, which may be below the card's own. Code
    /// for plain sm_90, without Hopper's own instructions, has the kernels of sm_120 and counts as that.
    pub fn code_architecture(&self) -> Option<u32> {
        self.queue().map(|gpu| gpu.code_architecture)
    }

    pub(crate) fn queue(&self) -> Option<&Gpu> {
        match &self.backend {
            Backend::Cpu(_) => None,
            Backend::Gpu(gpu) => Some(gpu),
        }
    }

    /// Whether the device has memory of its own, apart from the host's.
    pub fn has_own_memory(&self) -> bool {
        self.gpu().is_some() || self.free_bytes.is_some()
    }

    /// Bytes of its own memory that are free now, if it has any.
    pub fn free_memory(&self) -> Result<Option<usize>> {
        let Some(gpu) = self.queue() else {
            return Ok(self.free_bytes.as_ref().map(|free| free.load(Ordering::Relaxed)));
        };
        gpu.bind()?;
        Ok(Some(result::mem_get_info()?.0))
    }

    /// Holds back so many bytes of a GPU's memory, or what is free of them, for this queue and its second ones. When a
    /// later call lacks memory it gets these, so that no other program can starve it of a kernel's code or a graph.
    pub fn keep_reserve(&self, bytes: usize) -> Result<()> {
        self.queue().map_or(Ok(()), |gpu| gpu.bind().map(|_| gpu.stream.context.reserve.resize(bytes)))
    }

    /// Bytes of RAM that this queue and its [second ones](Self::second_queue) hold pinned.
    pub fn pinned_bytes(&self) -> usize {
        self.pinned_bytes.load(Ordering::Relaxed)
    }

    /// The size of an [`Activation`](crate::ops::Activation).
    pub fn activation_bytes(&self) -> usize {
        if self.gpu().is_some() { size_of::<f16>() } else { size_of::<f32>() }
    }

    /// Writes `values` as this device's activations. `output` must be aligned for them.
    pub fn encode_activations(&self, values: &[f32], output: &mut [u8]) {
        match self.backend {
            Backend::Cpu(_) => output.copy_from_slice(bytemuck::cast_slice(values)),
            Backend::Gpu(_) => bytemuck::cast_slice_mut::<_, f16>(output).convert_from_f32_slice(values),
        }
    }

    /// The scratch memory that running `ops` needs.
    pub fn scratch_bytes(&self, ops: &[Op]) -> usize {
        self.queue().and_then(|gpu| ops.iter().map(|op| gpu.dry_run(op).scratch_bytes).max()).unwrap_or(0)
    }

    /// Queues `ops`. Panics if `scratch` is smaller than [`Self::scratch_bytes`].
    ///
    /// # Safety
    /// Every pointer in the operations, and in the tables that they name, must be valid on this device for the sizes
    /// stated. That memory and `scratch` must stay allocated, and unused by anything else, until the work has ended.
    pub unsafe fn run(&self, ops: &[Op], scratch: &Buffer) -> Result<()> {
        ops.iter().try_for_each(Op::check)?;
        match &self.backend {
            // SAFETY: passed on from the caller.
            Backend::Cpu(pool) => unsafe { run_on_cpu(pool, ops) },
            // SAFETY: passed on from the caller.
            Backend::Gpu(gpu) => unsafe { gpu.run(ops, scratch) }?,
        }
        Ok(())
    }

    /// Records `ops` without running them. No other thread may use this queue meanwhile.
    pub fn record(&self, ops: &[Op], scratch: &Buffer) -> Result<Recording> {
        ops.iter().try_for_each(Op::check)?;
        Ok(Recording(match &self.backend {
            Backend::Cpu(pool) => Recorded::List(pool.clone(), ops.to_vec()),
            // SAFETY: capturing touches no memory that the operations name.
            Backend::Gpu(gpu) => Recorded::Graph(gpu.capture(|| unsafe { gpu.run(ops, scratch) })?),
        }))
    }

    /// Runs `ops` and gives the seconds that each took. On a GPU, timing an operation keeps it from overlapping its
    /// neighbours, which adds a few microseconds to it.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn profile(&self, ops: &[Op], scratch: &Buffer) -> Result<Vec<f64>> {
        ops.iter().try_for_each(Op::check)?;
        let time_on_cpu = |op: &Op| {
            let start = Instant::now();
            // SAFETY: passed on from the caller.
            unsafe { op.run_on_cpu() };
            start.elapsed().as_secs_f64()
        };
        match &self.backend {
            Backend::Cpu(pool) => Ok(parallel::lead(pool, || ops.iter().map(time_on_cpu).collect())),
            // SAFETY: passed on from the caller.
            Backend::Gpu(gpu) => unsafe { gpu.profile(ops, scratch) },
        }
    }

    /// Waits for all queued work, and reports any fault in it.
    pub fn synchronize(&self) -> Result<()> {
        self.queue().map_or(Ok(()), Gpu::synchronize)
    }

    /// Marks the work queued so far.
    pub fn fence(&self) -> Result<Fence> {
        Ok(Fence(self.queue().map(|gpu| gpu.stream.mark(false)).transpose()?))
    }

    /// A fence that also notes when it is reached, which holds the queue up for a moment.
    pub fn timed_fence(&self) -> Result<Fence> {
        Ok(Fence(self.queue().map(|gpu| gpu.stream.mark(true)).transpose()?))
    }

    /// Holds this queue's later work until another queue, of any device, reaches `fence`.
    pub fn wait_for(&self, fence: &Fence) -> Result<()> {
        match (self.queue(), &fence.0) {
            (Some(gpu), Some(mark)) => gpu.stream.wait_for(mark),
            _ => fence.wait(),
        }
    }
}

/// # Safety
/// As for [`Device::run`].
unsafe fn run_on_cpu(pool: &ThreadPool, ops: &[Op]) {
    // SAFETY: passed on from the caller.
    parallel::lead(pool, || ops.iter().for_each(|op| unsafe { op.run_on_cpu() }));
}

/// A point in a device's queue.
pub struct Fence(Option<Mark>);

impl Fence {
    /// Waits until the work before this point has ended.
    pub fn wait(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), Mark::wait)
    }

    /// Whether [`Self::wait`] would return at once, perhaps with an error.
    pub fn is_reached(&self) -> bool {
        self.0.as_ref().is_none_or(Mark::is_reached)
    }

    /// The time between two [timed](Device::timed_fence) fences of one queue. It waits for them, and is zero on the CPU.
    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
        self.0.as_ref().zip(start.0.as_ref()).map_or(Ok(0.0), |(end, start)| end.seconds_since(start))
    }
}

/// A list of operations that can be replayed: on a GPU, a CUDA graph.
pub struct Recording(Recorded);

enum Recorded {
    List(Arc<ThreadPool>, Vec<Op>),
    Graph(Graph),
}

impl Recording {
    /// Queues the operations on the device that recorded them.
    ///
    /// # Safety
    /// As for [`Device::run`], with the operations and scratch that were recorded.
    pub unsafe fn launch(&self) -> Result<()> {
        match &self.0 {
            // SAFETY: passed on from the caller.
            Recorded::List(pool, ops) => unsafe { run_on_cpu(pool, ops) },
            // SAFETY: passed on from the caller.
            Recorded::Graph(graph) => unsafe { graph.launch() }?,
        }
        Ok(())
    }
}
