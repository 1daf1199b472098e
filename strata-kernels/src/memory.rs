//! Memory that a device's operations can name.

use bytemuck::Pod;
use cudarc::driver::{DriverError, result, sys};
use memmap2::MmapMut;

use crate::{Device, Error, Result};

/// An allocation, zeroed at first and aligned to 256 bytes or more.
pub struct Buffer {
    device: Device,
    pointer: *mut u8,
    bytes: usize,
    place: Place,
}

enum Place {
    Ram(#[expect(dead_code, reason = "held to keep the mapping")] MmapMut),
    /// Part of another buffer.
    Borrowed,
    /// Another owner's host memory, which the GPU has been given access to.
    Registered,
    Pinned,
    Gpu,
}

// SAFETY: a buffer owns its memory, and its safe methods that write need `&mut self`.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Device {
    /// Allocates in the device's own memory.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let Some(gpu) = self.queue() else { return self.allocate_ram(bytes) };
        gpu.bind()?;
        // SAFETY: the memory is cleared before anything can read it.
        let address = unsafe { result::malloc_sync(bytes.max(1)) }.map_err(shortage("GPU memory", bytes))?;
        let buffer = Buffer { device: self.clone(), pointer: address as *mut u8, bytes, place: Place::Gpu };
        // SAFETY: the range is the new buffer, and the wait keeps other queues from racing with the clearing.
        unsafe { self.clear(buffer.pointer, bytes) }?;
        self.synchronize()?;
        Ok(buffer)
    }

    /// Allocates host memory that the device can use too, at the same address. Copies from it overlap other work.
    pub fn allocate_host(&self, bytes: usize) -> Result<Buffer> {
        let Some(gpu) = self.queue() else { return self.allocate_ram(bytes) };
        gpu.bind()?;
        // SAFETY: the memory is cleared before anything can read it.
        let pointer = unsafe { result::malloc_host(bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP) }
            .map_err(shortage("pinned RAM", bytes))?
            .cast::<u8>();
        // SAFETY: the range has just been allocated.
        unsafe { pointer.write_bytes(0, bytes) };
        Ok(Buffer { device: self.clone(), pointer, bytes, place: Place::Pinned })
    }

    /// Gives the GPU access to host memory, at the same address, until the returned buffer is dropped.
    ///
    /// # Safety
    /// The range must be writable, and stay allocated for that long.
    pub unsafe fn pin(&self, pointer: *mut u8, bytes: usize) -> Result<Buffer> {
        // SAFETY: passed on from the caller.
        unsafe { self.register(pointer, bytes, 0) }
    }

    /// Like [`Self::pin`], for memory that may only be read, such as a file's mapping. Not every GPU can do this.
    ///
    /// # Safety
    /// The range must stay allocated and unchanged for that long, and nothing may write through the buffer.
    pub unsafe fn pin_read_only(&self, pointer: *const u8, bytes: usize) -> Result<Buffer> {
        // SAFETY: passed on from the caller.
        unsafe { self.register(pointer.cast_mut(), bytes, sys::CU_MEMHOSTREGISTER_READ_ONLY) }
    }

    unsafe fn register(&self, pointer: *mut u8, bytes: usize, flags: u32) -> Result<Buffer> {
        if let Some(gpu) = self.queue() {
            gpu.bind()?;
            // SAFETY: passed on from the caller.
            let registered =
                unsafe { sys::cuMemHostRegister_v2(pointer.cast(), bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP | flags) };
            registered.result().map_err(shortage("pinned RAM", bytes))?;
        }
        let buffer = Buffer { device: self.clone(), pointer, bytes, place: Place::Registered };
        let mut address = pointer as u64;
        if self.queue().is_some() {
            // SAFETY: the range has just been registered.
            unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, pointer.cast(), 0) }.result()?;
        }
        // Some drivers, such as WSL's, map it elsewhere.
        if address == pointer as u64 { Ok(buffer) } else { Err(Error::OutOfMemory { memory: "pinned RAM", bytes }) }
    }

    /// Allocates ordinary host memory, which takes room only once it is written.
    pub fn allocate_ram(&self, bytes: usize) -> Result<Buffer> {
        let mut map = MmapMut::map_anon(bytes.max(1)).map_err(|_| Error::OutOfMemory { memory: "RAM", bytes })?;
        crate::platform::prefer_huge_pages(&map);
        Ok(Buffer { device: self.clone(), pointer: map.as_mut_ptr(), bytes, place: Place::Ram(map) })
    }

    /// Allocates a copy of `values`.
    pub fn upload<T: Copy>(&self, values: &[T]) -> Result<Buffer> {
        let mut buffer = self.allocate(size_of_val(values))?;
        buffer.write(0, values)?;
        Ok(buffer)
    }
}

fn shortage(memory: &'static str, bytes: usize) -> impl Fn(DriverError) -> Error {
    move |error| match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory { memory, bytes },
        _ => error.into(),
    }
}

impl Buffer {
    /// The buffer's size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address of its start, for operations. The host may follow it only if the buffer is not in GPU memory.
    pub fn pointer<T>(&self) -> *mut T {
        self.pointer.cast()
    }

    /// The address `offset` bytes in. Panics if `bytes` more do not fit.
    pub fn range<T>(&self, offset: usize, bytes: usize) -> *mut T {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "{offset} + {bytes} is beyond {}", self.bytes);
        self.pointer.wrapping_add(offset).cast()
    }

    /// A part of the buffer that can stand for a whole one.
    ///
    /// # Safety
    /// It must not be used after `self` is dropped, and writing through one must not race with using the other.
    pub unsafe fn part(&self, offset: usize, bytes: usize) -> Buffer {
        Buffer { device: self.device.clone(), pointer: self.range(offset, bytes), bytes, place: Place::Borrowed }
    }

    /// Writes `values` at a byte offset, after the device's queued work, and waits.
    pub fn write<T: Copy>(&mut self, offset: usize, values: &[T]) -> Result<()> {
        let bytes = size_of_val(values);
        // SAFETY: both ranges are checked or borrowed, and the copy ends before the borrows do.
        unsafe { self.device.copy(self.range(offset, bytes), values.as_ptr().cast(), bytes) }?;
        self.device.synchronize()
    }

    /// Reads `count` values from a byte offset, after the device's queued work.
    pub fn read<T: Pod>(&self, offset: usize, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        let bytes = size_of_val(values.as_slice());
        // SAFETY: both ranges are checked or owned, any bytes make a `Pod`, and the copy ends before returning.
        unsafe { self.device.copy(values.as_mut_ptr().cast(), self.range(offset, bytes), bytes) }?;
        self.device.synchronize()?;
        Ok(values)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if matches!(self.place, Place::Borrowed) {
            return;
        }
        // A GPU that has faulted refuses these calls, and its memory goes with the process.
        if self.device.queue().is_some_and(|gpu| gpu.bind().is_ok()) && self.device.synchronize().is_ok() {
            // SAFETY: the pointer came from the matching allocator, and the queue's work on it has ended.
            let _ = unsafe {
                match self.place {
                    Place::Ram(_) | Place::Borrowed => Ok(()),
                    Place::Registered => sys::cuMemHostUnregister(self.pointer.cast()).result(),
                    Place::Pinned => result::free_host(self.pointer.cast()),
                    Place::Gpu => result::free_sync(self.pointer as u64),
                }
            };
        }
    }
}
