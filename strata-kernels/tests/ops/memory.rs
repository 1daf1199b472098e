//! Buffers, which safe code can misuse without reaching memory that is not theirs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use strata_kernels::{Device, Error};

use crate::kit::Rig;

crate::on_both_devices!(
    a_slice_outlives_its_buffer,
    copies_reach_every_kind_of_memory,
    misuse_is_caught,
    pinned_memory_is_counted
);

fn a_slice_outlives_its_buffer(rig: &Rig) {
    let values: Vec<u32> = (0..1 << 18).collect();
    let slice = rig.device.upload(&values).unwrap().slice(400..).part(8, 12);
    assert_eq!(slice.read::<u32>(0, 3).unwrap(), [102, 103, 104]);
}

fn copies_reach_every_kind_of_memory(rig: &Rig) {
    let (device, other) = (&rig.device, rig.device.second_queue().unwrap());
    let bytes: Vec<u8> = (0..8192).map(|at| (at % 251) as u8).collect();
    let pinned = device.pin(&device.allocate_ram(8192).unwrap()).unwrap();
    let stops = [device.allocate(8192).unwrap(), device.allocate_host(8192).unwrap(), pinned];
    let last = stops.into_iter().fold(device.view(bytes.clone()), |from, to| {
        other.copy(&to, &from).unwrap();
        to
    });
    other.clear(&last.slice(..100)).unwrap();
    let mut arrived = vec![1_u8; 8192];
    other.read(&last, &mut arrived).unwrap();
    assert_eq!((&arrived[..100], &arrived[100..]), (&[0; 100][..], &bytes[100..]));
}

fn misuse_is_caught(rig: &Rig) {
    let device = &rig.device;
    let (buffer, view) = (device.allocate(64).unwrap(), device.view([0_u8; 64]));
    let panics = |misuse: &dyn Fn()| catch_unwind(AssertUnwindSafe(misuse)).is_err();
    assert!(panics(&|| drop(buffer.slice(..65))) && panics(&|| drop(buffer.slice(..32).part(usize::MAX, 2))));
    assert!(panics(&|| drop(buffer.read::<u64>(0, usize::MAX / 4))) && panics(&|| drop(buffer.write(61, &[0_u32]))));
    assert!(panics(&|| drop(device.copy(&buffer.slice(..8), &buffer.slice(8..)))));
    assert!(panics(&|| drop(device.copy(&buffer.slice(..8), &buffer.slice(4..12)))));
    assert!(panics(&|| drop(device.copy(&view, &buffer))) && panics(&|| drop(device.clear(&view))));
    assert_eq!(panics(&|| drop(Device::cpu(1).unwrap().copy(&buffer, &view))), rig.is_gpu());
    assert!(device.allocate(usize::MAX / 2).is_err());
}

fn pinned_memory_is_counted(rig: &Rig) {
    let (device, other) = (&rig.device, rig.device.second_queue().unwrap());
    let held = [device.allocate_host(100).unwrap(), other.pin(&device.allocate_ram(8192).unwrap()).unwrap()];
    assert_eq!(device.pinned_bytes(), 8292);
    drop(held);
    assert_eq!(other.pinned_bytes(), 0);
}

#[test]
fn pinned_memory_may_have_two_addresses() {
    let device = Device::limited_cpu(1, 0).unwrap();
    let memory = device.view([7_u8, 8, 9]);
    let (pinned, mut values) = (device.pin(&memory).unwrap().slice(1..), [0_u8; 2]);
    assert_ne!(pinned.pointer::<u8>(), pinned.host_pointer());
    assert_eq!(pinned.host_pointer::<u8>(), memory.range(1, 2));
    device.read(&pinned, &mut values).unwrap();
    assert_eq!(values, [8, 9]);
}

#[test]
fn a_limited_cpu_counts_its_own_memory() {
    let device = Device::limited_cpu(1, 1000).unwrap();
    let (slice, _host) = (device.allocate(600).unwrap().slice(..1), device.allocate_host(5000).unwrap());
    assert_eq!(device.second_queue().unwrap().free_memory().unwrap(), Some(400));
    assert!(matches!(device.allocate(401), Err(Error::OutOfMemory { bytes: 401, .. })));
    drop(slice);
    assert_eq!(device.free_memory().unwrap(), Some(1000));
}
