//! A queue of work on a GPU: its launches, and the graphs made from them.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, result, sys};

use crate::context::{Context, Stream};
use crate::ops::Launch;
use crate::{Buffer, Error, GpuInfo, Op, Result};

/// The runtime's `cudaErrorMemoryAllocation`.
const NO_MEMORY: i32 = 2;
/// The size of `Launch::counters`.
const COUNTER_BYTES: usize = 4096 * size_of::<u32>();

pub(crate) struct Gpu {
    pub(crate) info: GpuInfo,
    pub(crate) stream: Arc<Stream>,
    counters: sys::CUdeviceptr,
    pub(crate) code_architecture: u32,
}

impl Gpu {
    pub(crate) fn open(ordinal: usize, context: fn(usize) -> Result<Context>) -> Result<Self> {
        let gpus = crate::gpus()?;
        let info = gpus.get(ordinal).cloned().ok_or(Error::NoSuchGpu { ordinal, count: gpus.len() })?;
        let context = context(ordinal)?;
        context.bind()?;
        let code_architecture = probe(&info)?;
        Self::new(info, context.into(), code_architecture)
    }

    pub(crate) fn second_queue(&self) -> Result<Self> {
        self.with_reserve(|| Self::new(self.info.clone(), self.stream.context.clone(), self.code_architecture))
    }

    pub(crate) fn partitions(&self, count: usize, multiprocessors: u32) -> Result<Vec<Self>> {
        let open = |(context, multiprocessors): (Context, u32)| {
            let name = format!("{}, held to {multiprocessors} multiprocessors", self.info.name);
            Self::new(GpuInfo { name, multiprocessors, ..self.info.clone() }, context.into(), self.code_architecture)
        };
        Context::partitions(self.info.ordinal, count, multiprocessors)?.into_iter().map(open).collect()
    }

    fn new(info: GpuInfo, context: Arc<Context>, code_architecture: u32) -> Result<Self> {
        let stream = Stream::new(context)?;
        // SAFETY: the stream has bound its context, and clears the memory before any launch.
        let gpu = Self { info, stream, counters: unsafe { result::malloc_sync(COUNTER_BYTES) }?, code_architecture };
        // SAFETY: the range has just been allocated, and is freed only after the stream's work.
        unsafe { result::memset_d8_async(gpu.counters, 0, COUNTER_BYTES, gpu.bind()?) }?;
        Ok(gpu)
    }

    /// Makes the context current on this thread, as every driver call needs, and gives the stream.
    pub(crate) fn bind(&self) -> Result<sys::CUstream> {
        self.stream.bind()
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }

    /// Does `work`, which may take GPU memory, again if the context's reserve can give it what it lacked.
    pub(crate) fn with_reserve<T>(&self, work: impl FnMut() -> Result<T>) -> Result<T> {
        self.bind()?;
        self.stream.context.reserve.lend_to(work)
    }

    fn launch_settings(&self) -> Launch {
        Launch { multiprocessors: self.info.multiprocessors, architecture: self.code_architecture, ..Launch::default() }
    }

    pub(crate) fn dry_run(&self, op: &Op) -> Launch {
        op.dry_run(self.launch_settings())
    }

    /// # Safety
    /// As for [`Device::run`](crate::Device::run).
    pub(crate) unsafe fn run(&self, ops: &[Op], scratch: &Buffer) -> Result<()> {
        let settings = Launch {
            queue: self.bind()?.cast(),
            scratch: scratch.pointer(),
            counters: self.counters as *mut u32,
            ..self.launch_settings()
        };
        for op in ops {
            assert!(self.dry_run(op).scratch_bytes <= scratch.bytes(), "too little scratch for `{}`", op.name());
            let mut queued = 0;
            self.stream.context.reserve.lend_to(|| {
                let mut launch = Launch { queued, ..settings };
                // SAFETY: the caller vouches for the operation, and the scratch has just been measured.
                unsafe { op.launch(&mut launch) };
                queued = launch.queued;
                match launch.error {
                    0 => Ok(()),
                    NO_MEMORY => Err(Error::DriverOutOfMemory),
                    code => Err(Error::Launch { op: op.name(), code }),
                }
            })?;
        }
        Ok(())
    }

    /// Turns what `issue` puts on the stream into a graph, without running it.
    pub(crate) fn capture(&self, issue: impl Fn() -> Result<()>) -> Result<Graph> {
        self.with_reserve(|| self.capture_once(&issue))
    }

    fn capture_once(&self, issue: &dyn Fn() -> Result<()>) -> Result<Graph> {
        let stream = self.bind()?;
        // Relaxed, because a kernel's first launch loads its module.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        unsafe { result::stream::begin_capture(stream, mode) }?;
        let issued = issue();
        // SAFETY: the stream is live and capturing. The graph is destroyed once, after its executable copy is made.
        unsafe {
            let graph = result::stream::end_capture(stream);
            issued?;
            let graph = graph?;
            let mut executable = std::ptr::null_mut();
            let made = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result();
            result::graph::destroy(graph)?;
            made?;
            let graph = Graph { executable, stream: self.stream.clone() };
            result::graph::upload(executable, stream)?;
            Ok(graph)
        }
    }

    /// Seconds for each operation. They run from a graph, so that the host's launch rate stays out of the figures.
    ///
    /// # Safety
    /// As for [`Device::run`](crate::Device::run).
    pub(crate) unsafe fn profile(&self, ops: &[Op], scratch: &Buffer) -> Result<Vec<f64>> {
        let timed = |_| self.stream.new_event(sys::CUevent_flags::CU_EVENT_DEFAULT);
        let (events, stream) = ((0..=ops.len()).map(timed).collect::<Result<Vec<_>>>()?, self.bind()?);
        let mark = |event: &CudaEvent| {
            let external = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
            // SAFETY: the event and the stream are live.
            unsafe { sys::cuEventRecordWithFlags(event.cu_event(), stream, external) }.result()
        };
        let graph = self.capture(|| {
            mark(&events[0])?;
            for (op, end) in ops.iter().zip(&events[1..]) {
                // SAFETY: passed on from the caller.
                unsafe { self.run(&[*op], scratch) }?;
                mark(end)?;
            }
            Ok(())
        })?;
        // SAFETY: passed on from the caller.
        unsafe { graph.launch() }?;
        self.synchronize()?;
        events.windows(2).map(|pair| Ok(1e-3 * f64::from(pair[0].elapsed_ms(&pair[1])?))).collect()
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: freed once, after the work that used it.
        let _ = self.synchronize().map(|()| unsafe { result::free_sync(self.counters) });
    }
}

/// The compute capability of the code that the current GPU will run.
#[cfg(has_cuda)]
fn probe(info: &GpuInfo) -> Result<u32> {
    let mut launch = Launch::default();
    // SAFETY: this writes only to `launch`.
    unsafe { crate::ops::strata_probe(&mut launch) };
    match launch.error {
        0 => Ok(launch.architecture),
        _ => Err(Error::UnsupportedGpu { name: info.name.clone(), architecture: info.architecture }),
    }
}

#[cfg(not(has_cuda))]
fn probe(_: &GpuInfo) -> Result<u32> {
    Err(Error::BuiltWithoutCuda)
}

pub(crate) struct Graph {
    executable: sys::CUgraphExec,
    stream: Arc<Stream>,
}

// SAFETY: the driver lets any thread use a graph, one at a time, and `Graph` is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// # Safety
    /// The memory that the captured operations name must still be valid.
    pub(crate) unsafe fn launch(&self) -> Result<()> {
        // SAFETY: the graph and its stream are live, and the caller vouches for the rest.
        Ok(unsafe { result::graph::launch(self.executable, self.stream.bind()?) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.stream.bind().is_ok() {
            // SAFETY: destroyed once. The driver lets launches in flight finish.
            let _ = unsafe { result::graph::exec_destroy(self.executable) };
        }
    }
}
