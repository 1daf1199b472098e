//! Which devices a model runs on, and how they are opened.

use std::str::FromStr;

use strata_kernels::{Device, Error, HAS_CUDA, gpus};

use super::error::{Result, RunnerError, require};
use super::options::RunnerOptions;

/// The most devices that can share a model.
pub const MAX_DEVICES: usize = 4;

/// Where a model runs. It is parsed from `auto`, `all`, `cpu`, `cuda`, `cuda:N`, or a list such as `cuda:0,cuda:1`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The GPU with the most free memory, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// This GPU, or the one with the most free memory.
    Cuda(Option<usize>),
    /// The CPU, with so many bytes that are managed as a GPU's memory is. It lets tests run the expert cache anywhere.
    LimitedCpu(usize),
    /// Every GPU that makes the model faster, or else as [`Self::Auto`].
    All,
    /// Several devices, each with a run of the layers. [`Self::split`] makes it.
    Split(DeviceList),
}

/// Two to four devices, in the order of their layers. The last also has the LM head and the draft layer.
///
/// One may be named several times, which tests a split on a single GPU or none. Each naming of a GPU then has a CUDA
/// context of its own and an equal share of the free memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceList([Option<Member>; MAX_DEVICES]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Member {
    Cpu,
    LimitedCpu(usize),
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(',') {
            let devices = text.split(',').map(|name| name.trim().parse()).collect::<Result<Vec<_>, _>>()?;
            return Self::split(&devices).map_err(|error| error.to_string());
        }
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("all", _) => Ok(Self::All),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(None)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(Some(ordinal))),
            _ => Err("expected auto, all, cpu, cuda, cuda:N, or a list such as cuda:0,cuda:1".into()),
        }
    }
}

impl DeviceChoice {
    /// A split among two to four devices, which are all numbered GPUs or all the CPU.
    pub fn split(devices: &[Self]) -> Result<Self> {
        require((2..=MAX_DEVICES).contains(&devices.len()), "a split takes two to four devices")?;
        let mut members = [None; MAX_DEVICES];
        for (member, device) in members.iter_mut().zip(devices) {
            *member = Some(match *device {
                Self::Cpu => Member::Cpu,
                Self::LimitedCpu(memory) => Member::LimitedCpu(memory),
                Self::Cuda(Some(ordinal)) => Member::Cuda(ordinal),
                _ => return Err(RunnerError::Misuse("a split names each GPU by its number, as in cuda:0,cuda:1")),
            });
        }
        let split = Self::Split(DeviceList(members));
        require(
            [0, devices.len()].contains(&split.named_gpus().len()),
            "a split cannot mix GPUs with the CPU, which already computes experts that a GPU has no room for",
        )?;
        Ok(split)
    }

    /// The GPUs that it names by their numbers.
    pub fn named_gpus(self) -> Vec<usize> {
        let ordinal = |member| if let Member::Cuda(ordinal) = member { Some(ordinal) } else { None };
        match self {
            Self::Cuda(Some(ordinal)) => vec![ordinal],
            Self::Split(DeviceList(members)) => members.into_iter().flatten().filter_map(ordinal).collect(),
            _ => Vec::new(),
        }
    }

    /// Whether it takes a GPU if there is one.
    pub fn wants_gpu(self) -> bool {
        matches!(self, Self::Auto | Self::All | Self::Cuda(_)) || !self.named_gpus().is_empty()
    }
}

/// Opens the devices that the options name. If those leave the choice open, it opens every GPU that can be used, the
/// one with the most free memory first.
pub(super) fn open(options: &RunnerOptions) -> Result<Vec<Device>, Error> {
    let (threads, multiprocessors) = (options.threads, options.multiprocessors);
    if let Some(set) = options.instruction_set {
        set.hold_process();
    }
    let cpu = || Ok(vec![Device::cpu(threads)?]);
    let devices = match options.device {
        DeviceChoice::Split(list) => return list.open(threads, multiprocessors),
        DeviceChoice::Cpu => cpu(),
        DeviceChoice::LimitedCpu(memory) => Ok(vec![Device::limited_cpu(threads, memory)?]),
        DeviceChoice::Cuda(Some(ordinal)) => Ok(vec![Device::cuda(ordinal)?]),
        DeviceChoice::Cuda(None) => usable_gpus(),
        DeviceChoice::Auto | DeviceChoice::All => match usable_gpus() {
            Err(Error::NoDriver | Error::NoSuchGpu { .. }) => cpu(),
            Err(reason @ (Error::OldDriver(_) | Error::BuiltWithoutCuda | Error::UnsupportedGpu { .. })) => {
                tracing::warn!("running on the CPU: {reason}");
                cpu()
            }
            gpus => gpus,
        },
    }?;
    let Some(multiprocessors) = multiprocessors else { return Ok(devices) };
    devices.iter().map(|device| Ok(device.partitions(1, multiprocessors)?.remove(0))).collect()
}

/// If there is none, the error is the first one's.
fn usable_gpus() -> Result<Vec<Device>, Error> {
    let count = if HAS_CUDA { gpus()?.len() } else { gpus().map(|_| 0)? };
    let mut usable: Vec<_> = (0..count).flat_map(Device::cuda).collect();
    if usable.is_empty() {
        usable.push(Device::cuda(0)?);
    }
    usable.sort_by_cached_key(|gpu| std::cmp::Reverse(gpu.free_memory().ok()));
    Ok(usable)
}

impl DeviceList {
    fn open(self, threads: usize, multiprocessors: Option<u32>) -> Result<Vec<Device>, Error> {
        let members: Vec<_> = self.0.into_iter().flatten().collect();
        let mut devices = vec![None; members.len()];
        for (index, &member) in members.iter().enumerate() {
            if devices[index].is_some() {
                continue;
            }
            let places: Vec<_> = (0..members.len()).filter(|&place| members[place] == member).collect();
            for (&place, device) in places.iter().zip(member.open(places.len(), threads, multiprocessors)?) {
                devices[place] = Some(device);
            }
        }
        Ok(devices.into_iter().flatten().collect())
    }
}

impl Member {
    /// A device for each time that it is named.
    fn open(self, count: usize, threads: usize, multiprocessors: Option<u32>) -> Result<Vec<Device>, Error> {
        match (self, multiprocessors) {
            (Self::Cuda(ordinal), Some(multiprocessors)) => Device::cuda(ordinal)?.partitions(count, multiprocessors),
            (Self::Cuda(ordinal), None) => {
                [Device::cuda(ordinal)].into_iter().chain((1..count).map(|_| Device::cuda_apart(ordinal))).collect()
            }
            (_, Some(_)) => Err(Error::NoMultiprocessors),
            // They take turns on one set of threads, since those spin while they work.
            (Self::Cpu, None) => Ok(vec![Device::cpu(threads)?; count]),
            (Self::LimitedCpu(memory), None) => (0..count).map(|_| Device::limited_cpu(threads, memory)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_of_two_to_four_devices_of_one_kind() {
        let gpus = |text: &str| text.parse().map(DeviceChoice::named_gpus);
        assert_eq!(gpus("cuda:2,cuda:0, cuda:2"), Ok(vec![2, 0, 2]));
        assert_eq!(gpus("cpu,cpu,cpu,cpu"), Ok(Vec::new()));
        for (text, words) in [
            ("cuda:0,", "expected auto"),
            ("0,1", "such as cuda:0,cuda:1"),
            ("cuda,cuda", "by its number"),
            ("all,cpu", "by its number"),
            ("cuda:0,cpu", "cannot mix"),
            ("cpu,cpu,cpu,cpu,cpu", "two to four"),
        ] {
            assert!(gpus(text).is_err_and(|error| error.contains(words)), "{text}");
        }
    }
}
