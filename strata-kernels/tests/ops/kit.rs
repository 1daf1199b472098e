//! What the operations' tests and benchmarks share: a device that keeps its buffers, random inputs, an error measure.

#![allow(dead_code, reason = "tests and benchmarks each use a part")]

#[path = "small_pc.rs"]
mod small_pc;

use std::cell::RefCell;

use bytemuck::Pod;
use half::f16;
use strata_kernels::ops::Activation;
use strata_kernels::{Buffer, Device, Op};

/// Declares `fn(&Rig)` tests for the CPU and, ignored by default, for CUDA.
#[macro_export]
macro_rules! on_both_devices {
    ($($test:ident),* $(,)?) => {
        mod cpu {
            $(#[test] fn $test() { super::$test(&$crate::kit::Rig::cpu()) })*
        }
        mod cuda {
            $(#[test] #[ignore = "needs a GPU"] fn $test() { super::$test(&$crate::kit::Rig::cuda()) })*
        }
    };
}

/// A device, with buffers that live as long as it does and are known by their addresses.
pub struct Rig {
    pub device: Device,
    buffers: RefCell<Vec<Buffer>>,
    random: RefCell<fastrand::Rng>,
}

impl Rig {
    pub fn cpu() -> Self {
        Self::on(Device::cpu(0).unwrap())
    }

    pub fn cuda() -> Self {
        let whole = Device::cuda(0).unwrap();
        let held = small_pc::multiprocessors().map(|count| whole.partitions(1, count).unwrap().remove(0));
        Self::on(held.unwrap_or(whole))
    }

    pub fn on(device: Device) -> Self {
        if let Some(set) = small_pc::instruction_set() {
            set.hold_process();
        }
        Self { device, buffers: RefCell::default(), random: fastrand::Rng::with_seed(1).into() }
    }

    pub fn is_gpu(&self) -> bool {
        self.device.gpu().is_some()
    }

    pub fn seed(&self) -> u64 {
        self.random.borrow_mut().u64(..)
    }

    /// Bell-shaped values that f16 holds exactly, so that both devices are given the same ones.
    pub fn random(&self, count: usize, rms: f32) -> Vec<f32> {
        let mut random = self.random.borrow_mut();
        (0..count)
            .map(|_| f16::from_f32(2.0 * rms * (random.f32() + random.f32() + random.f32() - 1.5)).to_f32())
            .collect()
    }

    fn keep<T>(&self, buffer: Buffer) -> *mut T {
        let pointer = buffer.pointer();
        self.buffers.borrow_mut().push(buffer);
        pointer
    }

    pub fn upload<T: Copy>(&self, values: &[T]) -> *mut T {
        let bytes = size_of_val(values);
        let (source, buffer) = (self.device.allocate_ram(bytes).unwrap(), self.device.allocate(bytes).unwrap());
        // SAFETY: `source` is new and of this size. Tables hold pointers and padding, which no test reads as numbers.
        unsafe { source.host_pointer::<T>().copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        self.device.copy(&buffer, &source).unwrap();
        self.device.synchronize().unwrap();
        self.keep(buffer)
    }

    pub fn zeroed<T>(&self, count: usize) -> *mut T {
        self.keep(self.device.allocate(count * size_of::<T>()).unwrap())
    }

    /// Memory that reads as NaN in f16 and f32, so that a value never written shows.
    pub fn poisoned<T>(&self, count: usize) -> *mut T {
        self.upload(&vec![0xFF_u8; count * size_of::<T>()]).cast()
    }

    pub fn activations(&self, values: &[f32]) -> *mut Activation {
        let mut words = vec![0_f32; values.len()];
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..values.len() * self.device.activation_bytes()];
        self.device.encode_activations(values, bytes);
        self.upload(bytes).cast()
    }

    pub fn poisoned_activations(&self, count: usize) -> *mut Activation {
        self.poisoned::<u8>(count * self.device.activation_bytes()).cast()
    }

    pub fn read<T: Pod>(&self, from: *const T, count: usize) -> Vec<T> {
        let buffers = self.buffers.borrow();
        let offset = |buffer: &Buffer| from.addr().wrapping_sub(buffer.pointer::<u8>().addr());
        let buffer = buffers.iter().find(|buffer| offset(buffer) < buffer.bytes()).expect("an address of this rig");
        buffer.read(offset(buffer), count).unwrap()
    }

    pub fn read_activations(&self, from: *const Activation, count: usize) -> Vec<f32> {
        match self.is_gpu() {
            true => self.read::<f16>(from.cast(), count).into_iter().map(f16::to_f32).collect(),
            false => self.read(from.cast(), count),
        }
    }

    /// Runs operations on this rig's buffers, with poisoned scratch, and waits for them.
    pub fn run(&self, ops: &[Op]) {
        let scratch = self.device.upload(&vec![0xFF_u8; self.device.scratch_bytes(ops)]).unwrap();
        // SAFETY: tests build their operations from this rig's buffers, which outlive the wait below.
        unsafe { self.device.run(ops, &scratch) }.unwrap();
        self.device.synchronize().unwrap();
    }
}

/// Fails unless ‖actual − expected‖ / ‖expected‖ is at most `tolerance`. NaN never passes.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let difference: f64 = actual.iter().zip(expected).map(|(&a, e)| (f64::from(a) - e).powi(2)).sum();
    let error = (difference / expected.iter().map(|e| e * e).sum::<f64>()).sqrt();
    assert!(error <= tolerance, "{what}: relative error {error:.2e} exceeds {tolerance:.0e}");
}

/// Fails unless both hold the same bits.
#[track_caller]
pub fn assert_same(actual: &[f32], expected: &[f32], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    if let Some(at) = actual.iter().zip(expected).position(|(a, e)| a.to_bits() != e.to_bits() || a.is_nan()) {
        panic!("{what}: value {at} is {:e} and not {:e}", actual[at], expected[at]);
    }
}
