//! CUDA contexts, and their streams and events.
//!
//! A [`Context`] is a GPU's primary one, one of its own, or a *green* one, which is the primary one held to some of the
//! multiprocessors. The launchers link their own static CUDA runtime, which uses whichever context is bound here.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, result, sys};

use crate::reserve::Reserve;
use crate::{Error, Result};

/// More than any kernel's stack. The driver raises it by itself for one that needs more.
const STACK_BYTES: usize = 256;

pub(crate) struct Context {
    cuda: Arc<CudaContext>,
    green: Option<sys::CUgreenCtx>,
    pub(crate) reserve: Reserve,
}

// SAFETY: the green context is never made current, which is what the driver allows only one thread. It only makes streams.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    fn new(cuda: Arc<CudaContext>, green: Option<sys::CUgreenCtx>) -> Self {
        Self { cuda, green, reserve: Reserve::default() }
    }

    pub(crate) fn primary(ordinal: usize) -> Result<Self> {
        Ok(Self::new(with_small_stacks(CudaContext::new(ordinal)?)?, None))
    }

    pub(crate) fn apart(ordinal: usize) -> Result<Self> {
        Ok(Self::new(with_small_stacks(CudaContext::new_non_primary(ordinal, 0)?)?, None))
    }

    /// Green contexts on disjoint multiprocessors, each with the number that it got, which the driver may round up.
    pub(crate) fn partitions(ordinal: usize, count: usize, multiprocessors: u32) -> Result<Vec<(Self, u32)>> {
        let cuda = with_small_stacks(CudaContext::new(ordinal)?)?;
        // SAFETY: all zeros is the resource of no type.
        let mut whole: sys::CUdevResource = unsafe { std::mem::zeroed() };
        let (mut groups, mut made) = (vec![whole; count], count as u32);
        // SAFETY: the resource is live, and once filled it is of the type that was asked for.
        let available = unsafe {
            let kind = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
            sys::cuDeviceGetDevResource(cuda.cu_device(), &mut whole, kind).result()?;
            whole.__bindgen_anon_1.sm.smCount
        };
        let refusal = Error::NoSuchPartition { count, multiprocessors, available };
        if !(1..=available as usize).contains(&count.saturating_mul(multiprocessors as usize)) {
            return Err(refusal);
        }
        // No kernel uses clusters, so a group need not keep to the multiprocessors that could form one.
        let flags = sys::CUdevSmResourceSplit_flags::CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING as u32;
        let (output, rest) = (groups.as_mut_ptr(), std::ptr::null_mut());
        // SAFETY: `groups` has room for `made` resources, and the remainder may be left out.
        unsafe { sys::cuDevSmResourceSplitByCount(output, &mut made, &whole, rest, flags, multiprocessors) }
            .result()?;
        if (made as usize) < count {
            return Err(refusal);
        }
        let create = |group: &mut sys::CUdevResource| {
            let (mut description, mut green) = (std::ptr::null_mut(), std::ptr::null_mut());
            let required = sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as u32;
            // SAFETY: the driver has just filled the group with multiprocessors of this device.
            unsafe {
                sys::cuDevResourceGenerateDesc(&mut description, group, 1).result()?;
                sys::cuGreenCtxCreate(&mut green, description, cuda.cu_device(), required).result()?;
                Ok((Self::new(cuda.clone(), Some(green)), group.__bindgen_anon_1.sm.smCount))
            }
        };
        groups.iter_mut().map(create).collect()
    }

    /// Makes the context current on this thread, as every driver call needs.
    pub(crate) fn bind(&self) -> Result<()> {
        Ok(self.cuda.bind_to_thread()?)
    }
}

/// A context sets a stack aside for every thread that the GPU can hold, which by default takes 2 MiB a multiprocessor.
fn with_small_stacks(cuda: Arc<CudaContext>) -> Result<Arc<CudaContext>> {
    cuda.set_limit(sys::CUlimit::CU_LIMIT_STACK_SIZE, STACK_BYTES)?;
    Ok(cuda)
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.bind().is_ok() {
            self.reserve.resize(0);
        }
        if let Some(green) = self.green {
            // SAFETY: destroyed once, and after its streams, which keep `self` alive.
            let _ = unsafe { sys::cuGreenCtxDestroy(green) };
        }
    }
}

/// cudarc's own streams cannot belong to a green context.
pub(crate) struct Stream {
    pub(crate) context: Arc<Context>,
    handle: sys::CUstream,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub(crate) fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        context.bind()?;
        let (mut handle, flags) = (std::ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the context is live, and so is `handle`.
        unsafe {
            match context.green {
                Some(green) => sys::cuGreenCtxStreamCreate(&mut handle, green, flags, 0).result()?,
                None => sys::cuStreamCreate(&mut handle, flags).result()?,
            }
        }
        Ok(Arc::new(Self { context, handle }))
    }

    /// Binds its context, and gives its handle.
    pub(crate) fn bind(&self) -> Result<sys::CUstream> {
        self.context.bind()?;
        Ok(self.handle)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { result::stream::synchronize(self.bind()?) }?)
    }

    /// An event that has not been recorded yet.
    pub(crate) fn new_event(&self, flags: sys::CUevent_flags) -> Result<CudaEvent> {
        self.context.reserve.lend_to(|| Ok(self.context.cuda.new_event(Some(flags))?))
    }

    pub(crate) fn mark(self: &Arc<Self>, is_timed: bool) -> Result<Mark> {
        use sys::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
        let event = self.new_event(if is_timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING })?;
        // SAFETY: the event and the stream are live, and of one context.
        unsafe { result::event::record(event.cu_event(), self.bind()?) }?;
        Ok(Mark { event, _stream: self.clone() })
    }

    /// The mark may be of any context or GPU.
    pub(crate) fn wait_for(&self, mark: &Mark) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the event and the stream are live.
        Ok(unsafe { result::stream::wait_event(self.bind()?, mark.event.cu_event(), flags) }?)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: destroyed once. The driver lets its work finish.
        let _ = self.bind().map(|handle| unsafe { result::stream::destroy(handle) });
    }
}

/// A point in a stream.
pub(crate) struct Mark {
    event: CudaEvent,
    /// A green context must outlive the events that were recorded in it.
    _stream: Arc<Stream>,
}

impl Mark {
    pub(crate) fn wait(&self) -> Result<()> {
        Ok(self.event.synchronize()?)
    }

    pub(crate) fn is_reached(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { sys::cuEventQuery(self.event.cu_event()) != sys::CUresult::CUDA_ERROR_NOT_READY }
    }

    pub(crate) fn seconds_since(&self, start: &Self) -> Result<f64> {
        Ok(1e-3 * f64::from(start.event.elapsed_ms(&self.event)?))
    }
}
