//! Several devices on one processor: contexts apart, partitions, and what crosses between them.

use strata_kernels::matmul::InstructionSet;
use strata_kernels::ops::Swiglu;
use strata_kernels::{Buffer, Device, Error, Op};

use crate::kit::Rig;

/// Each device in turn queues work behind a fence of the one before, on memory that only the first has pinned.
fn relay(devices: &[Device]) {
    const WIDTH: usize = 4096;
    let first = &devices[0];
    let bytes = WIDTH * first.activation_bytes();
    let pinned = |index: usize| match index % 2 {
        0 => first.allocate_host(2 * bytes).unwrap(),
        _ => first.pin(&first.allocate_ram(2 * bytes).unwrap()).unwrap(),
    };
    let stops: Vec<_> = (0..=devices.len()).map(pinned).collect();
    let activations = |value: f32| {
        let rig = Rig::on(first.clone());
        rig.read(rig.activations(&[value; WIDTH]).cast::<u8>(), bytes)
    };
    // The gates are so large that each step multiplies by them exactly.
    for stop in &stops {
        stop.write(0, &activations(32.0)).unwrap();
    }
    stops[0].write(bytes, &activations(1.0 / 1024.0)).unwrap();
    let prepare = |(device, pair): (&Device, &[Buffer])| {
        let ends = [&pair[0], &pair[1]].map(|stop| device.reach(stop).unwrap());
        (ends, device.allocate(1 << 28).unwrap())
    };
    let legs: Vec<_> = devices.iter().zip(stops.windows(2)).map(prepare).collect();
    let mut fence = first.fence().unwrap();
    for (index, (device, ([from, to], ballast))) in devices.iter().zip(&legs).enumerate() {
        // The earlier devices are given more to do first, so that a later one would overtake them.
        (index..devices.len() - 1).for_each(|_| device.clear(ballast).unwrap());
        device.wait_for(&fence).unwrap();
        let (gate, up, output) = (from.range(0, bytes), from.range(bytes, bytes), to.range(bytes, bytes));
        let op = Op::from(Swiglu { gate, up, output, count: WIDTH });
        // SAFETY: the operation names rows of buffers that outlive the last fence.
        unsafe { device.record(&[op], ballast).unwrap().launch() }.unwrap();
        fence = device.fence().unwrap();
    }
    Device::cpu(1).unwrap().wait_for(&fence).unwrap();
    // SAFETY: all work on it has ended.
    let arrived = &unsafe { stops[devices.len()].host_bytes() }[bytes..];
    assert_eq!(arrived.to_vec(), activations(32f32.powi(devices.len() as i32) / 1024.0));
    assert_eq!(first.pinned_bytes(), stops.len() * 2 * bytes);
}

#[test]
fn cpus_relay_through_pinned_memory() {
    relay(&[Device::cpu(1).unwrap(), Device::cpu(1).unwrap()]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_contexts_relay_through_pinned_memory() {
    let apart = || Device::cuda_apart(0).unwrap();
    relay(&[apart(), Device::cuda(0).unwrap(), apart().second_queue().unwrap()]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_partitions_relay_through_pinned_memory() {
    let whole = Device::cuda(0).unwrap();
    let mut parts = whole.partitions(2, 8).unwrap();
    parts.push(parts[0].second_queue().unwrap());
    assert!(parts.iter().all(|part| part.gpu().unwrap().multiprocessors == 8));
    relay(&parts);
    for (count, each) in [(0, 8), (1, 0), (2, whole.gpu().unwrap().multiprocessors), (1, u32::MAX)] {
        assert!(matches!(whole.partitions(count, each), Err(Error::NoSuchPartition { .. })));
    }
}

#[test]
fn a_cpu_has_no_partitions() {
    assert!(matches!(Device::cpu(1).unwrap().partitions(1, 8), Err(Error::NoMultiprocessors)));
}

#[test]
fn instruction_sets_are_found_by_name() {
    for set in InstructionSet::available() {
        assert_eq!(set.to_string().to_lowercase().replace(' ', "-").parse::<InstructionSet>().unwrap(), set);
    }
    assert!("neon".parse::<InstructionSet>().unwrap_err().to_string().contains("portable"));
}
