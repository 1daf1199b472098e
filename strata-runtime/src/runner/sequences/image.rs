//! A sequence's memory as bytes that other threads can copy, while the device goes on with other work.

use std::ops::Range;
use std::sync::Arc;

use strata_kernels::{Buffer, Device, Fence};

use super::sequence::{HostBytes, Paired, Parked};
use super::store::ShardBuffer;
use crate::runner::error::Result;

/// The *pieces* of a sequence: each full page, and last the header followed by any page that is partly filled.
///
/// It does not hold the sequence's leases, so it must not be used once the sequence has been dropped.
pub(crate) struct Image {
    /// The next token's position.
    pub position: u32,
    pieces: Vec<Vec<Part>>,
    /// The end of each shard's work on this memory. A parked sequence has none.
    ready: Vec<Fence>,
}

pub(super) enum Part {
    Device(ShardBuffer),
    Host(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

/// One thread's way to and from an image: a staging buffer, and for each shard a queue that is not the windows'.
pub(crate) struct Lane {
    queues: Vec<Device>,
    buffer: Buffer,
}

impl Image {
    /// `pages` ends with the partly filled one, if there are more than `full_pages`.
    pub(super) fn new(
        header: Vec<Part>,
        mut pages: Vec<Vec<Part>>,
        full_pages: usize,
        position: u32,
        ready: Vec<Fence>,
    ) -> Self {
        let last = header.into_iter().chain(pages.drain(full_pages..).flatten()).collect();
        pages.push(last);
        Self::of_pieces(pages, position, ready)
    }

    /// An image of any pieces of a sequence.
    pub(super) fn of_pieces(pieces: Vec<Vec<Part>>, position: u32, ready: Vec<Fence>) -> Self {
        Self { position, pieces, ready }
    }

    pub fn of_parked(parked: &Parked) -> Self {
        let pages = parked.pages.iter().map(|page| vec![Part::Host(page.clone())]).collect();
        let header = vec![Part::Host(parked.header.clone())];
        Self::new(header, pages, parked.cursor.full_pages(), parked.cursor.position, Vec::new())
    }

    /// The size of each piece.
    pub fn sizes(&self) -> Vec<usize> {
        self.pieces.iter().map(|parts| parts.iter().map(Part::bytes).sum()).collect()
    }

    /// Copies a range of a piece to the start of the lane's buffer.
    pub fn download(&self, piece: usize, range: Range<usize>, lane: &mut Lane) -> Result<()> {
        self.copy(piece, range, lane, |lane, offset, part, range| {
            match part {
                Part::Device((shard, memory)) => {
                    lane.queues[*shard].copy(&lane.buffer.part(offset, range.len()), &memory.slice(range))?
                }
                Part::Host(host) => lane.bytes()[offset..][..range.len()].copy_from_slice(&(**host).as_ref()[range]),
            }
            Ok(())
        })
    }

    /// Fills a range of a piece from the start of the lane's buffer. Panics if the image is of a parked sequence.
    pub fn upload(&self, piece: usize, range: Range<usize>, lane: &mut Lane) -> Result<()> {
        self.copy(piece, range, lane, |lane, offset, part, range| {
            let Part::Device((shard, memory)) = part else { panic!("a parked sequence is never written") };
            Ok(lane.queues[*shard].copy(&memory.slice(range.clone()), &lane.buffer.part(offset, range.len()))?)
        })
    }

    /// Calls `each` with an offset in the lane and the range of a part that belongs there, and waits for its copies.
    fn copy(
        &self,
        piece: usize,
        range: Range<usize>,
        lane: &mut Lane,
        each: impl Fn(&mut Lane, usize, &Part, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        lane.queues.iter().zip(&self.ready).try_for_each(|(queue, fence)| queue.wait_for(fence))?;
        let mut start = 0;
        for part in &self.pieces[piece] {
            let (first, end) = (range.start.max(start), range.end.min(start + part.bytes()));
            if first < end {
                each(lane, first - range.start, part, first - start..end - start)?;
            }
            start += part.bytes();
        }
        Ok(lane.queues.iter().try_for_each(|queue| queue.fence()?.wait())?)
    }
}

impl Part {
    fn bytes(&self) -> usize {
        match self {
            Self::Device((_, memory)) => memory.bytes(),
            Self::Host(host) => (**host).as_ref().len(),
        }
    }
}

impl Lane {
    /// So many lanes of `bytes` each, which share a new queue of each shard's device.
    pub fn several<'a>(devices: impl Iterator<Item = &'a Device>, count: usize, bytes: usize) -> Result<Vec<Self>> {
        let queues = devices.map(Device::second_queue).collect::<Result<Vec<_>, _>>()?;
        (0..count).map(|_| Ok(Self { queues: queues.clone(), buffer: queues[0].allocate_host(bytes)? })).collect()
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: only this lane has the buffer, and an image waits for the copies that it queues. The parts of one
        // image are all in RAM or all on the device, so it never asks for these bytes between two such copies.
        unsafe { self.buffer.host_bytes_mut() }
    }
}

impl AsRef<[u8]> for HostBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<There> AsRef<[u8]> for Paired<HostBytes, There> {
    fn as_ref(&self) -> &[u8] {
        &self.memory.bytes
    }
}
