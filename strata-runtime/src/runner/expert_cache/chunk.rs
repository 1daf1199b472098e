//! Brings a prompt chunk the experts that the cache lacks, a layer at a time.
//!
//! While the GPU is on its way to a layer's router, the link copies the missing experts that are likeliest to be chosen.
//! Once the choices are known, the CPU computes those that few rows chose, and the link copies the rest. If the chunk is
//! so long that the link can copy all in the GPU's own time, the host waits for no choices.
//!
//! Copies go to a *landing room*, which even layers fill from its start and odd ones from its end. The experts that the
//! reply is likely to need move on from there to slots.

use std::time::Instant;

use half::f16;
use rayon::prelude::*;
use strata_kernels::matmul::InstructionSet;
use strata_kernels::ops::{Experts, Route, Tiers};
use strata_kernels::{Buffer, Device, Fence};

use super::ExpertCache;
use super::demand::COUNTED_ROWS;
use super::directory::best;
use super::link::{Relayed, Transfer};
use super::planner::Lack;
use super::rates::Estimate;
use super::timer::Timer;
use crate::runner::error::Result;
use crate::runner::info::TierCounts;
use crate::runner::memory::arena::Loan;
use crate::runner::memory::staging::Staging;
use crate::runner::weights::experts::LayerExperts;

/// The CPU computes up to this many outputs in a layer.
pub(super) const HOST_ROWS: usize = 8192;
/// The rows for each expert that is copied ahead at a time. The last of those delay the experts that were chosen.
const ROWS_A_GUESS: usize = 256;
const MOST_GUESSES: usize = 8;

/// What all chunks use.
pub(super) struct Chunks {
    layers: Vec<LayerBuffers>,
    /// In pinned RAM: each row's choices and input, the CPU's outputs, and each choice's place among those.
    choices: Buffer,
    inputs: Buffer,
    outputs: Buffer,
    places: Buffer,
    /// Of the GPU's work from one layer's experts to the next one's, by the row.
    timer: Timer,
    /// The end of the last chunk, and the layers whose `last_choices` nobody has read.
    unread: Option<(Fence, Vec<usize>, usize)>,
}

struct LayerBuffers {
    /// Each expert's address.
    table: Buffer,
    /// It sends on the link's queue, where the table cannot get behind the next layer's copies.
    table_staging: Staging,
    /// In pinned RAM, those of a chunk's last rows, if the host did not wait for them.
    last_choices: Buffer,
}

/// An open chunk's progress.
pub(crate) struct Supply {
    pub memory: Buffer,
    room: Buffer,
    rows: usize,
    /// The layer whose experts come next.
    layer: usize,
    /// Whether the host waits for its choices, and when it began to queue it.
    waits: bool,
    begun: Instant,
    /// Where each of its experts is in the room.
    landed: Vec<Option<Buffer>>,
    /// The bytes of the room that it and the layer before it take.
    used: usize,
    used_before: usize,
    /// The start and the end of the last layer's experts.
    run_start: Option<Fence>,
    last_run: Fence,
    /// The cache's, at that start.
    counts: TierCounts,
    unwaited: Vec<usize>,
    /// The link's queue, until the last layer has been supplied.
    link: Option<Device>,
    _loan: Loan,
}

impl Drop for Supply {
    /// A chunk that is given up must not leave copies running into memory that it gives back.
    fn drop(&mut self) {
        let _ = self.link.as_ref().map(Device::synchronize);
    }
}

impl Supply {
    /// Finds places for experts, in ascending order so that neighbours in RAM become one copy.
    fn land(&mut self, mut experts: Vec<usize>, layer: &LayerExperts) -> Vec<Transfer> {
        experts.sort_unstable();
        let bytes = experts.len() * layer.blob_bytes;
        let start = if self.layer.is_multiple_of(2) { self.used } else { self.room.bytes() - self.used - bytes };
        self.used += bytes;
        let land = |(expert, start): (usize, usize)| {
            (expert, self.landed[expert - layer.first].insert(self.room.part(start, layer.blob_bytes)).clone())
        };
        experts.into_iter().zip((start..).step_by(layer.blob_bytes)).map(land).collect()
    }

    /// How many more experts can land while the layer before is still running.
    fn clear_places(&self, layer: &LayerExperts) -> usize {
        self.room.bytes().saturating_sub(self.used_before + self.used) / layer.blob_bytes
    }
}

impl Chunks {
    pub fn new((device, link): (&Device, &Device), layers: &[LayerExperts], most_rows: usize) -> Result<Self> {
        let most = |size: fn(&LayerExperts) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let (active, row_bytes) = (most(|layer| layer.active), most(|layer| layer.shape.width) * size_of::<f16>());
        let choices = |rows: usize| device.allocate_host(rows.min(most_rows) * active * size_of::<u16>());
        let buffers = |layer: &LayerExperts| {
            Ok(LayerBuffers {
                table: device.allocate(layer.count * size_of::<usize>())?,
                table_staging: Staging::new(link, layer.count * size_of::<usize>())?,
                last_choices: choices(COUNTED_ROWS)?,
            })
        };
        Ok(Self {
            layers: layers.iter().map(buffers).collect::<Result<_>>()?,
            choices: choices(most_rows)?,
            inputs: device.allocate_host(most_rows * row_bytes)?,
            outputs: device.allocate_host((most_rows * active).min(HOST_ROWS) * row_bytes)?,
            places: choices(most_rows)?,
            timer: Timer::default(),
            unread: None,
        })
    }

    /// A large pinned buffer whose contents do not matter between chunks.
    pub fn pinned(&self) -> &Buffer {
        &self.outputs
    }
}

impl ExpertCache {
    /// The length of the next chunk, of the rows that are `left`.
    pub fn chunk_rows(&self, left: usize, most: usize) -> usize {
        let (directory, layers) = (&self.policy.directory, self.store.layers.len());
        let missing = directory.entries().len().saturating_sub(directory.usable().len() / 2) / layers;
        match (0..self.chunks.layers.len()).all(|layer| self.is_pinned(layer)) {
            true => self.rates.prices(0).chunk_rows(self.rates.row.map(|row| row.value), missing, left, most),
            false => most,
        }
    }

    /// Opens a chunk of so many rows, and lends it `bytes`. `None` if it must be shorter.
    pub fn begin_chunk(&mut self, rows: usize, bytes: usize) -> Result<Option<Supply>> {
        let (least, most) = self.sizes.landing_room(rows);
        let Some(spare) = self.arena.spare_bytes().checked_sub(bytes).filter(|&spare| spare >= least) else {
            return Ok(None);
        };
        // If RAM is short, the slots that are lent may hold the only copies in memory.
        let room_bytes = if self.windows.spills { least } else { most.min(spare / 256 * 256) };
        let Some(loan) = self.lend(room_bytes + bytes)? else { return Ok(None) };
        self.chunks.unread = None;
        self.policy.disturb().demand.fade_for_prompt(rows);
        self.trace.chunk(rows);
        let mut supply = Supply {
            memory: loan.memory.slice(room_bytes..),
            room: loan.memory.slice(..room_bytes),
            rows,
            layer: 0,
            waits: true,
            begun: Instant::now(),
            landed: Vec::new(),
            used: 0,
            used_before: 0,
            run_start: None,
            last_run: self.device.fence()?,
            counts: self.counts,
            unwaited: Vec::new(),
            link: Some(self.link.queue.clone()),
            _loan: loan,
        };
        self.link.queue.wait_for(&supply.last_run)?;
        self.begin_layer(&mut supply)?;
        Ok(Some(supply))
    }

    /// Call it once a layer's router has been queued. It gives the operation to queue next, with its experts.
    pub fn supply(&mut self, supply: &mut Supply, mut op: Experts) -> Result<Experts> {
        // Since the last layer, a window may have failed, or a sequence may have taken slots.
        self.forget_open_window()?;
        self.follow_arena()?;
        let store = self.store.clone();
        let (index, layer) = (supply.layer, &store.layers[supply.layer]);
        // The time says nothing about the rows if a generated window has run meanwhile.
        let is_undisturbed = std::mem::replace(&mut supply.counts, self.counts) == self.counts;
        if let Some(start) = supply.run_start.take().filter(|_| is_undisturbed) {
            self.chunks.timer.add(start, &self.device, supply.rows)?;
        }
        self.rates.queueing.observe((is_undisturbed && supply.waits).then(|| supply.begun.elapsed().as_secs_f64()));
        let shares = self.rates.uses_host() && layer.shape.shares_prompts();
        let mut lacks = match supply.waits {
            true => self.wait_for_choices(supply, &op, shares)?,
            false => self.lack_all(supply, &op)?,
        };
        let most_rows =
            if shares && supply.waits { self.chunks.outputs.bytes() / size_of::<f16>() / layer.shape.width } else { 0 };
        let prices = self.rates.prices(index);
        let on_host = prices.share(&mut lacks, most_rows);
        let (on_host, sent) = lacks.split_at(on_host);

        // The rest may land on the layer before.
        self.link.queue.wait_for(&supply.last_run)?;
        let transfers = supply.land(sent.iter().map(|lack| lack.expert).collect(), layer);
        let relayed = self.link.send_pinned(transfers)?;
        let (start, reads) = (Instant::now(), store.reads());
        self.work_on_host(supply, layer, on_host, &relayed)?;
        if on_host.len() + relayed.count >= self.threads.current_num_threads() && store.reads() == reads {
            let expected =
                on_host.iter().map(|lack| prices.on_host(lack)).sum::<f64>() + prices.relay * relayed.count as f64;
            let estimate = &mut self.rates.chunk_host;
            // Relaying alone may have waited for the link.
            estimate.observe((!on_host.is_empty()).then(|| estimate.value * start.elapsed().as_secs_f64() / expected));
        }

        let directory = &self.policy.directory;
        let address = |(expert, landed): (usize, &Option<Buffer>)| match (landed, directory.slot_of(expert)) {
            (Some(landed), _) => landed.pointer::<u8>(),
            (None, Some(slot)) => self.arena.memory().range(directory.bytes_of(slot).start, layer.blob_bytes),
            (None, None) => std::ptr::null_mut(),
        };
        let table: Vec<_> = (layer.first..).zip(&supply.landed).map(address).collect();
        let buffers = &mut self.chunks.layers[index];
        buffers.table_staging.send(&buffers.table, &table)?;
        self.device.wait_for(&self.link.queue.fence()?)?;
        // The first layers also wait for kernels to load, and for the n-gram table.
        supply.run_start =
            (supply.rows >= self.sizes.long_rows && index > 1).then(|| self.device.timed_fence()).transpose()?;
        op.blobs = buffers.table.pointer();
        if !on_host.is_empty() {
            let (host_outputs, host_places) = (self.chunks.outputs.pointer(), self.chunks.places.pointer());
            op.tiers = Tiers { host_outputs, host_places, ..Tiers::default() };
        }
        Ok(op)
    }

    /// Call it once that operation has been queued.
    pub fn end_layer(&mut self, supply: &mut Supply) -> Result<()> {
        let (ended, has_waited, landed) = (supply.layer, supply.waits, std::mem::take(&mut supply.landed));
        (supply.layer, supply.used_before) = (ended + 1, std::mem::take(&mut supply.used));
        // The link is idle, so it gets its work first.
        if supply.layer < self.chunks.layers.len() {
            self.begin_layer(supply)?;
        } else {
            supply.link = None;
        }
        if has_waited {
            self.keep_landed(ended, supply.rows, &landed)?;
        }
        supply.last_run = self.device.fence()?;
        // A window that ran before the next layer would take the error for its own.
        self.store.check()
    }

    /// An error means that the chunk's results are wrong.
    pub fn end_chunk(&mut self, mut supply: Supply) -> Result<()> {
        if !supply.unwaited.is_empty() {
            let rows = supply.rows.min(COUNTED_ROWS);
            self.chunks.unread = Some((self.device.fence()?, std::mem::take(&mut supply.unwaited), rows));
        }
        self.store.check()
    }

    /// Counts the choices that the last chunk did not wait for, so that the next windows admit what it ended with.
    pub(super) fn learn_from_last_chunk(&mut self) -> Result<()> {
        let Some((end, layers, rows)) = self.chunks.unread.take() else { return Ok(()) };
        end.wait()?;
        for index in layers {
            let LayerExperts { first, active, .. } = self.store.layers[index];
            // SAFETY: the chunk has ended, and no other has begun.
            let choices = bytemuck::cast_slice(unsafe { self.chunks.layers[index].last_choices.host_bytes() });
            self.policy.disturb().demand.credit_prompt(first, &choices[..rows * active], active);
            self.trace.choices(first, &choices[..rows * active]);
        }
        Ok(())
    }

    fn is_pinned(&self, layer: usize) -> bool {
        self.policy.directory.experts_of(layer).all(|expert| self.store.is_pinned(expert))
    }

    /// The current layer's experts that have no slot and have not landed.
    fn missing(&self, supply: &Supply) -> impl Iterator<Item = usize> {
        let directory = &self.policy.directory;
        let experts = directory.experts_of(supply.layer).zip(&supply.landed);
        experts.filter(|&(expert, landed)| landed.is_none() && directory.slot_of(expert).is_none()).map(|pair| pair.0)
    }

    /// Decides whether to wait for the layer's choices. Its first copies start at once either way.
    fn begin_layer(&mut self, supply: &mut Supply) -> Result<()> {
        let layer = &self.store.layers[supply.layer];
        supply.landed = vec![None; layer.count];
        self.link.timer.take()?.into_iter().for_each(|seconds| self.rates.copy.observe(Some(seconds)));
        if let Some(seconds) = self.chunks.timer.take()? {
            self.rates.row.get_or_insert(Estimate::new(seconds)).observe(Some(seconds));
        }
        let mut missing: Vec<_> = self.missing(supply).collect();
        let prices = self.rates.prices(supply.layer);
        let is_hidden = |row: Estimate| prices.hides_link(row.value * supply.rows as f64, missing.len());
        let is_futile = !self.rates.uses_host() || self.rates.row.is_some_and(is_hidden);
        supply.waits = !(supply.rows >= self.sizes.long_rows && is_futile && self.is_pinned(supply.layer));
        if supply.waits {
            // These keep the link busy until the host has queued the layer, and can feed it bit by bit.
            missing = self.guesses(supply, (self.rates.queueing.value / prices.copy) as usize);
        }
        missing.truncate(supply.clear_places(layer));
        self.link.send(supply.land(missing, layer), &self.threads)?;
        supply.begun = Instant::now();
        Ok(())
    }

    /// Up to so many of the current layer's missing experts that are worth copying unasked, the likeliest first.
    fn guesses(&self, supply: &Supply, most: usize) -> Vec<usize> {
        let (layer, is_long) = (&self.store.layers[supply.layer], supply.rows >= self.sizes.long_rows);
        if supply.rows * layer.active < layer.count || !self.rates.uses_link() {
            return Vec::new();
        }
        // Other guesses would cost the CPU or the disk more than they are likely to save.
        let is_cheap = |&expert: &usize| is_long || self.store.is_pinned(expert);
        best(self.missing(supply).filter(is_cheap), most, |expert| self.policy.directory.demand.lasting(expert))
    }

    /// Queues the routing of the last `rows` of the operation's rows.
    fn route(&self, op: &Experts, rows: usize, choices: &Buffer, inputs: Option<&Buffer>) -> Result<()> {
        let Experts { count, active, input, width, .. } = *op;
        let route = Route {
            rows: rows as u32,
            logits: op.logits.wrapping_add((op.rows as usize - rows) * count as usize),
            choices: choices.range(0, rows * active as usize * size_of::<u16>()),
            host_inputs: inputs.map_or(std::ptr::null_mut(), Buffer::pointer),
            count,
            active,
            input,
            width,
        };
        // SAFETY: the logits and the input are the chunk's, and the host's buffers have room for its rows.
        Ok(unsafe { self.device.run(&[route.into()], &self.arena.memory().slice(..0)) }?)
    }

    fn lack_all(&mut self, supply: &mut Supply, op: &Experts) -> Result<Vec<Lack>> {
        self.route(op, supply.rows.min(COUNTED_ROWS), &self.chunks.layers[supply.layer].last_choices, None)?;
        supply.unwaited.push(supply.layer);
        Ok(self.missing(supply).map(|expert| Lack { expert, rows: supply.rows, is_pinned: true }).collect())
    }

    /// Keeps the link busy with guesses until the router has run, and gives what is then still lacking.
    fn wait_for_choices(&mut self, supply: &mut Supply, op: &Experts, sends_inputs: bool) -> Result<Vec<Lack>> {
        self.route(op, supply.rows, &self.chunks.choices, sends_inputs.then_some(&self.chunks.inputs))?;
        let (routed, store) = (self.device.fence()?, self.store.clone());
        let layer = &store.layers[supply.layer];
        let guesses = self.guesses(supply, supply.clear_places(layer));
        for guesses in guesses.chunks(supply.rows.div_ceil(ROWS_A_GUESS).min(MOST_GUESSES)) {
            if routed.is_reached() {
                break;
            }
            self.link.send(supply.land(guesses.to_vec(), layer), &self.threads)?;
            self.link.pace()?;
        }
        routed.wait()?;

        let mut rows_of = vec![0; layer.count];
        self.choices(supply.layer, supply.rows).iter().for_each(|&expert| rows_of[usize::from(expert)] += 1);
        let lack = |expert| Lack { expert, rows: rows_of[expert - layer.first], is_pinned: store.is_pinned(expert) };
        Ok(self.missing(supply).map(lack).filter(|lack| lack.rows > 0).collect())
    }

    /// Those of the layer that the host has last waited for.
    fn choices(&self, layer: usize, rows: usize) -> &[u16] {
        let count = rows * self.store.layers[layer].active;
        // SAFETY: only the next layer's routing writes them, which is not queued while the cache is borrowed.
        &bytemuck::cast_slice(unsafe { self.chunks.choices.host_bytes() })[..count]
    }

    /// Computes the CPU's share, and relays the experts that are not pinned, on all threads.
    fn work_on_host(&self, supply: &Supply, layer: &LayerExperts, share: &[Lack], relayed: &Relayed) -> Result<()> {
        if share.is_empty() && relayed.count == 0 {
            return Ok(());
        }
        let (width, mut outputs, mut places) =
            (layer.shape.width, self.chunks.outputs.clone(), self.chunks.places.clone());
        // SAFETY: the GPU has written the inputs. It last read the others in the layer before, which has ended.
        let (inputs, mut outputs, places): (&[f16], &mut [f16], &mut [u16]) = unsafe {
            let inputs = bytemuck::cast_slice(self.chunks.inputs.host_bytes());
            (
                inputs,
                bytemuck::cast_slice_mut(outputs.host_bytes_mut()),
                bytemuck::cast_slice_mut(places.host_bytes_mut()),
            )
        };
        let (mut pairs, mut is_shared) = (vec![Vec::new(); layer.count], vec![false; layer.count]);
        for lack in share {
            is_shared[lack.expert - layer.first] = true;
            self.store.read_ahead(lack.expert);
        }
        let choices = self.choices(supply.layer, supply.rows).iter().enumerate();
        for (pair, &expert) in choices.filter(|(_, one)| is_shared[usize::from(**one)]) {
            pairs[usize::from(expert)].push(pair);
        }
        // The longest first, so that the threads end together.
        let mut next_place = 0..;
        let tasks = share.iter().rev().map(|lack| {
            let pairs = &pairs[lack.expert - layer.first];
            pairs.iter().zip(&mut next_place).for_each(|(&pair, place)| places[pair] = place);
            (lack.expert, pairs, outputs.split_off_mut(..pairs.len() * width).expect("the share fits"))
        });
        let mut tasks: Vec<_> = tasks.map(Ok).collect();
        // The link waits for these, so they go first.
        tasks.splice(..0, (0..relayed.lanes).map(Err));
        let (store, link) = (&self.store, &self.link);
        let work = |task: Result<(usize, &Vec<usize>, &mut [f16]), usize>| match task {
            Ok((expert, pairs, outputs)) => {
                let rows: Vec<_> = pairs.iter().map(|pair| &inputs[pair / layer.active * width..][..width]).collect();
                let blob = store.get(expert);
                outputs.copy_from_slice(&layer.shape.run(InstructionSet::best(), (*blob).as_ref(), &rows.concat()));
                Ok(())
            }
            Err(lane) => link.relay(lane, relayed),
        };
        self.threads.install(|| tasks.into_iter().par_bridge().try_for_each(work))
    }

    /// Counts the layer's choices, and moves the experts that landed to slots if they are worth more than the owners.
    fn keep_landed(&mut self, index: usize, rows: usize, landed: &[Option<Buffer>]) -> Result<()> {
        let (layer, choices) = (&self.store.layers[index], self.choices(index, rows));
        let choices = choices[choices.len().saturating_sub(COUNTED_ROWS * layer.active)..].to_vec();
        self.trace.choices(layer.first, &choices);
        let has_landed = |expert: usize| landed[expert - layer.first].is_some();
        let moves = self.policy.keep_from_prompt(index, &choices, has_landed, |owner| self.store.is_in_ram(owner));
        for (expert, slot) in moves {
            self.policy.directory.evict(slot);
            landed[expert - layer.first].iter().try_for_each(|from| self.device.copy(&self.slot(slot), from))?;
            self.policy.directory.put(expert, slot);
        }
        Ok(())
    }
}
