//! Memory that a device's operations can name, and the copies between its kinds.
//!
//! A [`Buffer`] is a range of an allocation, and keeps all of that alive. An allocation remembers each queue that has
//! been given a copy to or from it, and waits for those queues before it is freed. So no safe call can reach memory that
//! is out of bounds or gone.

use std::any::Any;
use std::ops::{Bound, RangeBounds};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{NoUninit, Pod};
use cudarc::driver::{DriverError, result, sys};
use memmap2::MmapMut;

use crate::cpu::PINNED_BIT;
use crate::{Device, Error, Result};

/// A checked span of memory, which keeps its allocation alive. Clones and slices name the same bytes.
///
/// A new allocation is zeroed, and aligned to 256 bytes or more.
#[derive(Clone)]
pub struct Buffer {
    allocation: Arc<Allocation>,
    offset: usize,
    bytes: usize,
}

struct Allocation {
    device: Device,
    /// Where operations find it.
    address: *mut u8,
    /// Where the host and the driver's copies find it. It differs only for memory that was pinned afterwards.
    host_address: *mut u8,
    bytes: usize,
    kind: Kind,
    /// Whether it counts toward [`Device::pinned_bytes`].
    is_pinned: bool,
    /// The queues that may have copies to or from it in flight.
    queues: Mutex<Vec<Device>>,
}

enum Kind {
    Gpu,
    /// RAM that the driver allocated.
    Pinned,
    /// Other host memory that the device has been given access to.
    Registered(Buffer),
    /// Memory that another device has pinned.
    Reached(Buffer),
    Ram {
        _map: MmapMut,
        /// Whether it counts against the memory of a [`Device::limited_cpu`].
        is_counted: bool,
    },
    /// Host memory that belongs to this value, and may only be read.
    View {
        _owner: Arc<dyn Any + Send + Sync>,
    },
}

// SAFETY: the addresses stay valid while the allocation lives, and safe code reaches their bytes only by copies.
unsafe impl Send for Allocation {}
// SAFETY: as above. The copies that the CPU makes take turns.
unsafe impl Sync for Allocation {}

/// Held while the CPU copies or clears, since two threads may have clones of one buffer.
static CPU_TURN: Mutex<()> = Mutex::new(());

impl Device {
    /// Allocates in the device's own memory.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let Some(gpu) = self.queue() else { return Ok(self.map_ram(bytes, true)?.into()) };
        // SAFETY: the memory is cleared before anything can read it.
        let allocate = || unsafe { result::malloc_sync(bytes.max(1)) }.map_err(shortage("GPU memory", bytes));
        let address = gpu.with_reserve(allocate)?;
        let buffer = self.adopt(address as *mut u8, bytes, Kind::Gpu).into();
        self.clear(&buffer)?;
        // Other queues must not race with the clearing.
        self.synchronize()?;
        Ok(buffer)
    }

    /// Allocates host memory that the device can use too, at the same address. Copies from it overlap other work.
    pub fn allocate_host(&self, bytes: usize) -> Result<Buffer> {
        let Some(gpu) = self.queue() else { return Ok(self.map_ram(bytes, false)?.pinned().into()) };
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP | sys::CU_MEMHOSTALLOC_PORTABLE;
        // SAFETY: the memory is cleared before anything can read it.
        let allocate = || unsafe { result::malloc_host(bytes.max(1), flags) }.map_err(shortage("pinned RAM", bytes));
        let pointer = gpu.with_reserve(allocate)?.cast::<u8>();
        // SAFETY: the range has just been allocated.
        unsafe { pointer.write_bytes(0, bytes) };
        Ok(self.adopt(pointer, bytes, Kind::Pinned).pinned().into())
    }

    /// Allocates ordinary host memory, which takes room only once it is written.
    pub fn allocate_ram(&self, bytes: usize) -> Result<Buffer> {
        Ok(self.map_ram(bytes, false)?.into())
    }

    /// Allocates a copy of `values`. Their type may have no padding, since a buffer's bytes can be read back:
    ///
    /// ```compile_fail,E0277
    /// strata_kernels::Device::cpu(1).unwrap().upload(&[(1_u8, 2_u32)]);
    /// ```
    pub fn upload<T: NoUninit>(&self, values: &[T]) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values))?;
        self.write(&buffer, values)?;
        Ok(buffer)
    }

    /// A buffer of the bytes that `owner` holds, such as a part of a mapped file. It can only be read.
    pub fn view(&self, owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Buffer {
        let owner = Arc::new(owner);
        let bytes = (*owner).as_ref();
        let (pointer, bytes) = (bytes.as_ptr().cast_mut(), bytes.len());
        self.adopt(pointer, bytes, Kind::View { _owner: owner }).into()
    }

    /// Locks host memory in RAM and gives the device access to it, through the buffer that is returned.
    ///
    /// The device may know it by another address than the host does, as under WSL2. Not every GPU can pin a
    /// [`Self::view`].
    pub fn pin(&self, memory: &Buffer) -> Result<Buffer> {
        let (pointer, bytes) = (memory.host_pointer::<u8>(), memory.bytes);
        let registered = || self.adopt(pointer, bytes, Kind::Registered(memory.clone())).pinned();
        let Some(gpu) = self.queue() else {
            let mut allocation = registered();
            if self.has_own_memory() {
                allocation.address = pointer.map_addr(|address| address | PINNED_BIT);
            }
            return Ok(allocation.into());
        };
        let access = if memory.is_read_only() { sys::CU_MEMHOSTREGISTER_READ_ONLY } else { 0 };
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP | sys::CU_MEMHOSTREGISTER_PORTABLE | access;
        // SAFETY: the range is host memory, which the new allocation keeps alive until it has unregistered it.
        let register = || unsafe { sys::cuMemHostRegister_v2(pointer.cast(), bytes, flags) }.result();
        gpu.with_reserve(|| register().map_err(shortage("pinned RAM", bytes)))?;
        registered().addressed_by_gpu()
    }

    /// Gives this device's operations access to memory that any device has pinned, through the buffer that is returned.
    /// Nothing is pinned again, but each GPU may know the memory by an address of its own.
    pub fn reach(&self, pinned: &Buffer) -> Result<Buffer> {
        let mut allocation = self.adopt(pinned.host_pointer(), pinned.bytes, Kind::Reached(pinned.clone()));
        let Some(gpu) = self.queue() else {
            if pinned.allocation.device.queue().is_none() && self.has_own_memory() {
                allocation.address = pinned.pointer();
            }
            return Ok(allocation.into());
        };
        gpu.bind()?;
        allocation.addressed_by_gpu()
    }

    /// Queues a copy between any two kinds of memory.
    ///
    /// Panics if the sizes differ, if the buffers overlap, if `to` is read-only, or if the CPU is given a GPU's memory.
    pub fn copy(&self, to: &Buffer, from: &Buffer) -> Result<()> {
        assert_eq!(to.bytes, from.bytes, "a copy needs buffers of one size");
        let (target, source) = (self.writable(to), self.readable(from));
        assert!(target.addr().abs_diff(source.addr()) >= to.bytes, "a copy's buffers overlap");
        // SAFETY: the ranges are disjoint, and their allocations wait for this queue before they are freed.
        unsafe { self.transfer(target, source, to.bytes, to.is_in_ram() && from.is_in_ram()) }
    }

    /// Queues the zeroing of a buffer. It panics as [`Self::copy`] does, and a GPU cannot clear RAM that is not pinned.
    pub fn clear(&self, buffer: &Buffer) -> Result<()> {
        let target = self.writable(buffer);
        match self.queue() {
            None => {
                let _turn = CPU_TURN.lock();
                // SAFETY: the range is writable host memory, and no other thread's copy is running.
                unsafe { target.write_bytes(0, buffer.bytes) }
            }
            Some(gpu) => {
                // SAFETY: the allocation waits for this queue before it is freed, and the driver checks the address.
                unsafe { result::memset_d8_async(buffer.pointer::<u8>() as u64, 0, buffer.bytes, gpu.bind()?) }?
            }
        }
        Ok(())
    }

    /// Writes `values` at the start of a buffer, after this queue's work, and waits. Panics if they do not fit.
    pub fn write<T: NoUninit>(&self, to: &Buffer, values: &[T]) -> Result<()> {
        let to = to.part(0, size_of_val(values));
        // SAFETY: both ranges are checked or borrowed, and the copy ends before the borrow does.
        unsafe { self.transfer(self.writable(&to), values.as_ptr().cast(), to.bytes, to.is_in_ram()) }?;
        self.synchronize()
    }

    /// Fills `values` from the start of a buffer, after this queue's work. Panics if it holds too few.
    pub fn read<T: Pod>(&self, from: &Buffer, values: &mut [T]) -> Result<()> {
        let from = from.part(0, size_of_val(values));
        // SAFETY: both ranges are checked or borrowed, any bytes make a `Pod`, and the copy ends before the borrow does.
        unsafe { self.transfer(values.as_mut_ptr().cast(), self.readable(&from), from.bytes, from.is_in_ram()) }?;
        self.synchronize()
    }

    /// Reads `count` values from an address that an operation names, after this queue's work.
    ///
    /// # Safety
    /// The range must be in this device's own memory, and hold valid values of the type.
    pub unsafe fn read_at<T: Copy + Default>(&self, from: *const T, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::default(); count];
        // SAFETY: the caller vouches for the source, and the copy ends before `values` moves.
        unsafe { self.transfer(values.as_mut_ptr().cast(), from.cast(), size_of_val(&values[..]), false) }?;
        self.synchronize()?;
        Ok(values)
    }

    /// # Safety
    /// The ranges must be disjoint, and stay valid until the copy has ended.
    unsafe fn transfer(&self, to: *mut u8, from: *const u8, bytes: usize, is_within_ram: bool) -> Result<()> {
        let Some(gpu) = self.queue() else {
            let _turn = CPU_TURN.lock();
            // SAFETY: passed on from the caller, and no other thread's copy is running.
            unsafe { to.copy_from_nonoverlapping(from, bytes) };
            return Ok(());
        };
        if is_within_ram {
            // The driver has the host make such a copy, which must not overtake the queue.
            gpu.synchronize()?;
        }
        // SAFETY: passed on from the caller. With unified addressing the driver tells the kinds of memory apart.
        Ok(unsafe { sys::cuMemcpyAsync(to as u64, from as u64, bytes, gpu.bind()?) }.result()?)
    }

    /// The address that a copy on this queue uses. From now on the buffer's allocation outlives the queue's work.
    fn readable(&self, buffer: &Buffer) -> *mut u8 {
        match self.queue() {
            None => assert!(buffer.is_in_ram(), "the CPU cannot reach a GPU's memory"),
            Some(gpu) => {
                let mut queues = buffer.allocation.queues.lock().unwrap_or_else(PoisonError::into_inner);
                if !queues.iter().filter_map(Device::queue).any(|known| std::ptr::eq(known, gpu)) {
                    queues.push(self.clone());
                }
            }
        }
        buffer.allocation.host_address.wrapping_add(buffer.offset)
    }

    fn writable(&self, buffer: &Buffer) -> *mut u8 {
        assert!(!buffer.is_read_only(), "the buffer may only be read");
        self.readable(buffer)
    }

    fn map_ram(&self, bytes: usize, is_counted: bool) -> Result<Allocation> {
        let mut map = MmapMut::map_anon(bytes.max(1)).map_err(|_| Error::OutOfMemory { memory: "RAM", bytes })?;
        crate::platform::prefer_huge_pages(&map);
        if let Some(free) = self.free_bytes.as_ref().filter(|_| is_counted) {
            free.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |free| free.checked_sub(bytes))
                .map_err(|_| Error::OutOfMemory { memory: "the device's memory", bytes })?;
        }
        Ok(self.adopt(map.as_mut_ptr(), bytes, Kind::Ram { _map: map, is_counted }))
    }

    fn adopt(&self, address: *mut u8, bytes: usize, kind: Kind) -> Allocation {
        // Operations, which name memory by bare addresses, run on the queue that allocated it.
        let queues = Mutex::new(vec![self.clone()]);
        Allocation { device: self.clone(), address, host_address: address, bytes, kind, is_pinned: false, queues }
    }
}

fn shortage(memory: &'static str, bytes: usize) -> impl Fn(DriverError) -> Error {
    move |error| match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory { memory, bytes },
        _ => error.into(),
    }
}

impl Allocation {
    /// Pinned memory, at the address by which the current context knows it.
    fn addressed_by_gpu(mut self) -> Result<Buffer> {
        let mut address = 0;
        // SAFETY: `address` is live, and the driver refuses memory that is not pinned.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, self.host_address.cast(), 0) }.result()?;
        self.address = address as *mut u8;
        Ok(self.into())
    }

    fn pinned(mut self) -> Self {
        self.device.pinned_bytes.fetch_add(self.bytes, Ordering::Relaxed);
        self.is_pinned = true;
        self
    }
}

impl From<Allocation> for Buffer {
    fn from(allocation: Allocation) -> Self {
        Self { offset: 0, bytes: allocation.bytes, allocation: Arc::new(allocation) }
    }
}

impl Buffer {
    /// The buffer's size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address of its start, for operations.
    pub fn pointer<T>(&self) -> *mut T {
        self.allocation.address.wrapping_add(self.offset).cast()
    }

    /// The address of its start, for the host. Panics if it is in a GPU's memory.
    pub fn host_pointer<T>(&self) -> *mut T {
        assert!(self.is_in_ram(), "the host cannot reach a GPU's memory");
        self.allocation.host_address.wrapping_add(self.offset).cast()
    }

    /// The address `offset` bytes in, for operations. Panics if `bytes` more do not fit.
    pub fn range<T>(&self, offset: usize, bytes: usize) -> *mut T {
        self.check(offset, bytes);
        self.pointer::<T>().wrapping_byte_add(offset)
    }

    /// So many of its bytes, from `offset` on. Panics if they do not fit.
    pub fn part(&self, offset: usize, bytes: usize) -> Self {
        self.check(offset, bytes);
        Self { allocation: self.allocation.clone(), offset: self.offset + offset, bytes }
    }

    /// A range of its bytes. Panics if they do not fit.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.bytes,
        };
        self.part(start, end.wrapping_sub(start))
    }

    /// Both as one, if `next` starts where this one ends in the same allocation.
    pub fn joined(&self, next: &Self) -> Option<Self> {
        let is_adjacent = Arc::ptr_eq(&self.allocation, &next.allocation) && self.offset + self.bytes == next.offset;
        is_adjacent.then(|| Self { bytes: self.bytes + next.bytes, ..self.clone() })
    }

    /// Writes `values` at a byte offset, after the queued work of the device that allocated it, and waits.
    pub fn write<T: NoUninit>(&self, offset: usize, values: &[T]) -> Result<()> {
        self.allocation.device.write(&self.slice(offset..), values)
    }

    /// Reads `count` values from a byte offset, after the queued work of the device that allocated it.
    pub fn read<T: Pod>(&self, offset: usize, count: usize) -> Result<Vec<T>> {
        let source = self.part(offset, count.saturating_mul(size_of::<T>()));
        let mut values = vec![T::zeroed(); count];
        self.allocation.device.read(&source, &mut values)?;
        Ok(values)
    }

    /// Its bytes. Panics if it is in a GPU's memory.
    ///
    /// # Safety
    /// Nothing may write them while the result lives.
    pub unsafe fn host_bytes(&self) -> &[u8] {
        // SAFETY: the range is initialised host memory that `self` keeps alive. The caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(self.host_pointer(), self.bytes) }
    }

    /// Its bytes, to write. Panics if it is in a GPU's memory, or read-only.
    ///
    /// # Safety
    /// Nothing else may use them while the result lives.
    pub unsafe fn host_bytes_mut(&mut self) -> &mut [u8] {
        assert!(!self.is_read_only(), "the buffer may only be read");
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.host_pointer(), self.bytes) }
    }

    fn check(&self, offset: usize, bytes: usize) {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "{offset} + {bytes} is beyond {}", self.bytes);
    }

    fn is_in_ram(&self) -> bool {
        !matches!(self.allocation.kind, Kind::Gpu)
    }

    fn is_read_only(&self) -> bool {
        match &self.allocation.kind {
            Kind::View { .. } => true,
            Kind::Registered(memory) | Kind::Reached(memory) => memory.is_read_only(),
            Kind::Gpu | Kind::Pinned | Kind::Ram { .. } => false,
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let (Kind::Ram { is_counted: true, .. }, Some(free)) = (&self.kind, &self.device.free_bytes) {
            free.fetch_add(self.bytes, Ordering::Relaxed);
        }
        if self.is_pinned {
            self.device.pinned_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        }
        // A GPU that has faulted refuses these calls, and its memory goes with the process.
        let queues = self.queues.get_mut().unwrap_or_else(PoisonError::into_inner);
        let failures = queues.iter().filter(|queue| queue.synchronize().is_err()).count();
        if failures == 0 && self.device.queue().is_some_and(|gpu| gpu.bind().is_ok()) {
            // SAFETY: the address came from the matching allocator, and all work on it has ended.
            let _ = unsafe {
                match self.kind {
                    Kind::Gpu => result::free_sync(self.address as u64),
                    Kind::Pinned => result::free_host(self.host_address.cast()),
                    Kind::Registered(_) => sys::cuMemHostUnregister(self.host_address.cast()).result(),
                    Kind::Ram { .. } | Kind::View { .. } | Kind::Reached(_) => Ok(()),
                }
            };
        }
    }
}
