//! One CUDA stream, and the graphs and events made from it.
//!
//! The launchers link their own static CUDA runtime, which uses the primary context that is bound here.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr, result, sys};

use crate::ops::Launch;
use crate::{Buffer, Error, GpuInfo, Op, Result};

/// The length of `Launch::counters`.
const COUNTERS: usize = 4096;

pub(crate) struct Gpu {
    pub(crate) info: GpuInfo,
    stream: Arc<CudaStream>,
    counters: CudaSlice<u32>,
    pub(crate) code_architecture: u32,
}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        let gpus = crate::gpus()?;
        let info = gpus.get(ordinal).cloned().ok_or(Error::NoSuchGpu { ordinal, count: gpus.len() })?;
        let context = CudaContext::new(ordinal)?;
        // SAFETY: work is ordered by streams and fences alone; nothing relies on cudarc's own events.
        unsafe { context.disable_event_tracking() };
        let code_architecture = probe(&info)?;
        let stream = context.new_stream()?;
        Ok(Self { info, counters: stream.alloc_zeros(COUNTERS)?, stream, code_architecture })
    }

    /// Makes the context current on this thread, as every driver call needs, and gives the stream.
    pub(crate) fn bind(&self) -> Result<sys::CUstream> {
        self.stream.context().bind_to_thread()?;
        Ok(self.stream.cu_stream())
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    pub(crate) fn fence(&self) -> Result<CudaEvent> {
        Ok(self.stream.record_event(None)?)
    }

    pub(crate) fn wait_for(&self, fence: &CudaEvent) -> Result<()> {
        Ok(self.stream.wait(fence)?)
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
            counters: self.counters.device_ptr(&self.stream).0 as *mut u32,
            ..self.launch_settings()
        };
        for op in ops {
            assert!(self.dry_run(op).scratch_bytes <= scratch.bytes(), "too little scratch for `{}`", op.name());
            let mut launch = settings;
            // SAFETY: the caller vouches for the operation, and the scratch has just been measured.
            unsafe { op.launch(&mut launch) };
            if launch.error != 0 {
                return Err(Error::Launch { op: op.name(), code: launch.error });
            }
        }
        Ok(())
    }

    /// Turns what `issue` puts on the stream into a graph, without running it.
    pub(crate) fn capture(&self, issue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let stream = self.bind()?;
        // Relaxed, because a kernel's first launch loads its module.
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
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
        let timed = || self.stream.context().new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let events = (0..=ops.len()).map(|_| timed()).collect::<std::result::Result<Vec<_>, _>>()?;
        let mark = |event: &CudaEvent| {
            let external = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
            // SAFETY: the event and the stream are live.
            unsafe { sys::cuEventRecordWithFlags(event.cu_event(), self.stream.cu_stream(), external) }.result()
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
    stream: Arc<CudaStream>,
}

// SAFETY: the driver lets any thread use a graph, one at a time, and `Graph` is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// # Safety
    /// The memory that the captured operations name must still be valid.
    pub(crate) unsafe fn launch(&self) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        // SAFETY: the graph and its stream are live, and the caller vouches for the rest.
        Ok(unsafe { result::graph::launch(self.executable, self.stream.cu_stream()) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.stream.context().bind_to_thread().is_ok() {
            // SAFETY: destroyed once. The driver lets launches in flight finish.
            let _ = unsafe { result::graph::exec_destroy(self.executable) };
        }
    }
}
