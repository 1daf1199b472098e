//! Pins as much of the experts' RAM as a limit and the system allow.
//!
//! If that is not all, every layer has the same share pinned, so that the link and the CPU both have work in each.

use std::sync::mpsc::Receiver;

use strata_kernels::Buffer;

use super::sizes::PINNED_PAGES_SHARE;

/// What is left unpinned below a system's limit, for the driver's own needs.
const DRIVER_HEADROOM: usize = 256 << 20;

#[derive(Clone, Copy)]
pub(super) struct PinLimit {
    /// The most that the experts may take.
    pub bytes: usize,
    /// What the offloaded pages of a sequence may need later.
    pub page_bytes: usize,
}

/// Pins the start of each layer, once `loaded` has told of enough bytes. It gives up if that ends early.
///
/// A layer that `pin` refuses shows that the system has a limit, as WSL2 does, and that nothing is left below it. So
/// all are released, and pinned again within a lower limit.
pub(super) fn pin_layers(
    layers: &[Buffer],
    mut limit: PinLimit,
    loaded: Receiver<usize>,
    pin: impl Fn(&Buffer) -> Option<Buffer>,
) -> Vec<Option<Buffer>> {
    let (total, mut ready) = (layers.iter().map(Buffer::bytes).sum::<usize>(), 0);
    'attempt: loop {
        let (mut pinned, mut pinned_bytes, mut end) = (Vec::new(), 0, 0);
        for layer in layers {
            end += layer.bytes();
            while ready < end {
                let Ok(bytes) = loaded.recv() else { return Vec::new() };
                ready = bytes.saturating_add(ready);
            }
            let bytes = (layer.bytes() as u128 * limit.bytes.min(total) as u128 / total.max(1) as u128) as usize;
            match (bytes > 0).then(|| pin(&layer.slice(..bytes))) {
                Some(None) => {
                    let headroom = DRIVER_HEADROOM.max(limit.page_bytes.min(pinned_bytes / PINNED_PAGES_SHARE));
                    limit.bytes = pinned_bytes.saturating_sub(headroom);
                    continue 'attempt;
                }
                start => pinned.push(start.flatten()),
            }
            pinned_bytes += bytes;
        }
        return pinned;
    }
}

#[cfg(test)]
mod tests {
    use strata_kernels::Device;

    use super::*;

    const GIB: usize = 1 << 30;

    /// How many sixteenths of each of 16 layers of a quarter gibibyte are pinned on a system with this limit.
    fn pinned_share(system: usize, bytes: usize, page_bytes: usize) -> usize {
        let (device, (sender, loaded)) = (Device::cpu(1).unwrap(), std::sync::mpsc::channel());
        sender.send(usize::MAX).unwrap();
        let pin = |layer: &Buffer| device.pin(layer).ok().filter(|_| device.pinned_bytes() <= system);
        let layers = vec![device.allocate_ram(GIB / 4).unwrap(); 16];
        let pinned = pin_layers(&layers, PinLimit { bytes, page_bytes }, loaded, pin);
        let each = device.pinned_bytes() / 16;
        assert!(pinned.len() == 16 && pinned.iter().all(|start| start.as_ref().map_or(0, Buffer::bytes) == each));
        each / (GIB / 64)
    }

    #[test]
    fn pinning_stops_at_its_own_limit_and_short_of_the_systems() {
        assert_eq!(pinned_share(4 * GIB, usize::MAX, GIB), 16);
        assert_eq!(pinned_share(4 * GIB, GIB + 1, GIB), 4);
        assert_eq!(pinned_share(3 * GIB, usize::MAX, 0), 11);
        assert_eq!(pinned_share(3 * GIB, usize::MAX, GIB / 2), 10);
        assert_eq!(pinned_share(3 * GIB, usize::MAX, 9 * GIB), 9);
        assert_eq!(pinned_share(0, usize::MAX, 0), 0);
    }
}
