//! Finds the NVIDIA driver and its GPUs. This works in a build without CUDA code too, which can then say so.

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{DriverError, result};

use crate::{Error, Result};

/// The CUDA version that the kernels are built with, as the driver numbers it.
const CUDA_VERSION: i32 = 13_000;

/// What the driver says of a GPU.
#[derive(Clone, Debug, Default)]
pub struct GpuInfo {
    /// The number to give [`Device::cuda`](crate::Device::cuda).
    pub ordinal: usize,
    /// The card's name.
    pub name: String,
    /// Compute capability, such as 90.
    pub architecture: u32,
    /// Streaming multiprocessors.
    pub multiprocessors: u32,
    /// Their peak clock.
    pub clock_hertz: f64,
    /// Bytes of memory.
    pub memory: usize,
    /// The memory's peak rate, in bytes a second.
    pub bandwidth: f64,
    /// Whether a desktop uses it too, whose need for memory changes at any time.
    pub has_desktop: bool,
    /// Whether its memory is the system's RAM, as on a DGX Spark or a Jetson.
    pub shares_ram: bool,
}

impl GpuInfo {
    /// Whether [code for that compute capability](crate::Device::code_architecture) leaves out instructions that make
    /// this card faster.
    pub fn is_slowed_by(&self, code_architecture: u32) -> bool {
        let kernels = |architecture| match architecture {
            ..80 => "plain",
            80..90 => "with asynchronous copies",
            90 => "with Hopper's instructions",
            _ => "with dependent launch",
        };
        kernels(code_architecture) != kernels(self.architecture)
    }

    /// The tensor cores' peak rate for 8-bit integers, in operations a second.
    pub fn tensor_integer_operations(&self) -> f64 {
        let each_clock = match self.architecture {
            80 => 4096.0,
            90 => 8192.0,
            100..120 => 16384.0,
            _ => 2048.0,
        };
        each_clock * f64::from(self.multiprocessors) * self.clock_hertz
    }

    /// Their peak rate for f16 products with f32 sums: half that for integers, and on GeForce cards a quarter.
    pub fn tensor_flops(&self) -> f64 {
        self.tensor_integer_operations() / if self.name.contains("GeForce") { 4.0 } else { 2.0 }
    }
}

/// The newest CUDA version that the driver supports, such as 13010 for 13.1.
pub fn driver_version() -> Result<i32> {
    // SAFETY: this loads the driver's library, whose initialisers have no preconditions.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::NoDriver);
    }
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

/// The machine's GPUs. It is an error if the driver is missing or too old.
pub fn gpus() -> Result<Vec<GpuInfo>> {
    let version = driver_version()?;
    if version < CUDA_VERSION {
        return Err(Error::OldDriver(version));
    }
    match result::init() {
        Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(Vec::new()),
        other => other?,
    }
    (0..result::device::get_count()?).map(describe).collect()
}

fn describe(ordinal: i32) -> Result<GpuInfo> {
    let device = result::device::get(ordinal)?;
    // SAFETY: the driver has just returned this device.
    let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) }.map(|value| value as u32);
    let memory_hertz = 1e3 * f64::from(attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?);
    let bus_bytes = f64::from(attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) / 8.0;
    Ok(GpuInfo {
        ordinal: ordinal as usize,
        name: result::device::get_name(device)?,
        architecture: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        clock_hertz: 1e3 * f64::from(attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?),
        // SAFETY: as above.
        memory: unsafe { result::device::total_mem(device) }?,
        // Data moves on both edges of the clock.
        bandwidth: 2.0 * memory_hertz * bus_bytes,
        // A card that drives a display has a watchdog for long kernels. WSL2 reaches Windows' card through this file.
        has_desktop: attribute(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0
            || std::path::Path::new("/dev/dxg").exists(),
        shares_ram: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_of_another_generation_is_slow() {
        let is_slow = |(architecture, code)| GpuInfo { architecture, ..GpuInfo::default() }.is_slowed_by(code);
        assert_eq!([(86, 75), (120, 75), (120, 89), (90, 86), (90, 120)].map(is_slow), [true; 5]);
        assert_eq!([(75, 75), (89, 86), (90, 90), (103, 100), (130, 120)].map(is_slow), [false; 5]);
    }

    /// The figures are those of NVIDIA's papers on each architecture, without sparsity.
    #[test]
    fn tensor_rates_are_the_published_ones() {
        for (name, architecture, multiprocessors, megahertz, floats, integers) in [
            ("NVIDIA GeForce RTX 3090", 86, 82, 1695.0, 71.0, 284.0),
            ("NVIDIA GeForce RTX 4090", 89, 128, 2520.0, 165.2, 660.6),
            ("NVIDIA GeForce RTX 5090", 120, 170, 2407.0, 209.5, 838.0),
            ("NVIDIA RTX A6000", 86, 84, 1800.0, 154.8, 309.7),
            ("NVIDIA A100", 80, 108, 1410.0, 312.0, 624.0),
        ] {
            let gpu = GpuInfo {
                name: name.into(),
                architecture,
                multiprocessors,
                clock_hertz: 1e6 * megahertz,
                ..GpuInfo::default()
            };
            assert!((gpu.tensor_flops() / 1e12 / floats - 1.0).abs() < 0.005, "{name}");
            assert!((gpu.tensor_integer_operations() / 1e12 / integers - 1.0).abs() < 0.005, "{name}");
        }
    }
}
