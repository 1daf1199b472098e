//! A *shard* is all of a loaded model that belongs to one device: the weights of its layers, and its workspace, graphs
//! and experts.
//!
//! It queues the parts of a window. It knows no sequences, whose memory reaches it only through the window's table.

pub(super) mod experts;
pub(super) mod profiler;
pub(super) mod tower;
mod workspace;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::ThreadPool;
use strata_kernels::ops::ROW_TILE;
use strata_kernels::{Buffer, Device, Op, Recording};
use strata_model::Pixels;

use self::experts::{ExpertMemory, Experts, OpenWindow};
use self::profiler::Profiler;
use self::tower::Tower;
use self::workspace::Workspace;
use super::error::{Result, RunnerError};
use super::forward::op_list::OpList;
use super::forward::program::{Addresses, Program};
use super::forward::window::Segment;
use super::forward::workspace::residual_bytes;
use super::memory::pool::Pool;
use super::options::RunnerOptions;
use super::plan::Plan;
use super::plan::fit::RESERVE;
use super::sequences::pages::PageSwap;
use super::stopwatch::Stopwatch;
use super::weights::blueprint::{Advance, Blueprint};
use super::weights::dense::logit_width;
use super::weights::ngrams::{Gatherer, Trigram};

pub(super) struct Shard {
    pub device: Device,
    pub program: Program,
    threads: Arc<ThreadPool>,
    graphs: HashMap<Segment, Recording>,
    weights: Buffer,
    /// Present if it is in RAM.
    embedding: Option<Buffer>,
    pub experts: Experts,
    pub workspace: Workspace,
    /// Present if one of its layers reads the n-gram table.
    pub gatherer: Option<Gatherer>,
    /// Loaded for the first picture.
    tower: Option<Tower>,
    pin_limit: usize,
    /// Present while operations are timed.
    pub profiler: Option<Profiler>,
}

/// What a shard takes before any weights are read. That takes a while, in which another program could take memory that
/// the plan counts on, and another shard's experts could take all the RAM that can be pinned.
pub(super) struct ShardMemory {
    experts: ExpertMemory,
    workspace: Workspace,
    weights: Buffer,
    embedding: Option<Buffer>,
}

impl ShardMemory {
    /// If the plan has an arena, `sequences` is confined to it.
    pub fn allocate(
        plan: &Plan,
        (device, threads): (&Device, &ThreadPool),
        sequences: &Pool,
        progress: Advance,
    ) -> Result<Self> {
        let experts = ExpertMemory::allocate(plan, device, sequences)?;
        let (workspace, weights) = (Workspace::allocate(plan, device)?, device.allocate(plan.program.weights.bytes())?);
        device.keep_reserve(RESERVE)?;
        Ok(Self {
            experts,
            workspace,
            weights,
            embedding: plan.program.weights.load_embedding(device, threads, progress)?,
        })
    }
}

impl Shard {
    /// Fills the memory of a plan's program.
    pub fn load(
        mut program: Program,
        ShardMemory { experts, workspace, weights, embedding }: ShardMemory,
        (device, threads): (Device, Arc<ThreadPool>),
        options: &RunnerOptions,
        progress: Advance,
    ) -> Result<Self> {
        let mut stopwatch = Stopwatch::start();
        program.weights.blueprint.load(&device, &weights, &threads, progress)?;
        stopwatch.lap("loading the dense weights");
        let experts = experts.load(&program, (&device, &threads), options, progress)?;
        program.experts.blueprint = Blueprint::default();
        stopwatch.lap("loading the experts");

        let (graphs, gatherer) = (HashMap::new(), program.model.ple().map(Gatherer::new).transpose()?);
        let mut shard = Self {
            device,
            program,
            threads,
            graphs,
            weights,
            embedding,
            experts,
            workspace,
            gatherer,
            tower: None,
            pin_limit: options.pinned_memory.unwrap_or(usize::MAX),
            profiler: None,
        };
        // Recording takes a few windows' time, which would otherwise show in the first answer and mislead drafting.
        for segment in (1..=ROW_TILE as usize).flat_map(|rows| Segment::all(rows, 1, 1)) {
            shard.graph(segment)?;
        }
        stopwatch.lap("recording windows");
        Ok(shard)
    }

    /// The addresses for a chunk's open window. Without one, those of every generated window.
    pub fn addresses(&self, window: Option<&OpenWindow>) -> Addresses {
        Addresses {
            weights: self.weights.pointer(),
            embedding: self.embedding.as_ref().map_or(std::ptr::null(), |table| table.pointer()),
            workspace: self.workspace.memory.pointer(),
            results: self.workspace.results.pointer(),
            experts: self.experts.source(window),
        }
    }

    pub fn record(&self, segment: Segment) -> OpList {
        segment.record(&self.program, &self.addresses(None))
    }

    fn graph(&mut self, segment: Segment) -> Result<&Recording> {
        if !self.graphs.contains_key(&segment) {
            self.graphs.insert(segment, self.device.record(&self.record(segment).ops, &self.workspace.scratch)?);
        }
        Ok(&self.graphs[&segment])
    }

    /// Queues a segment of an open generated window, whose table has been sent.
    pub fn launch(&mut self, segment: Segment) -> Result<()> {
        if self.profiler.is_some() {
            let (list, scratch) = (self.record(segment), self.workspace.scratch.clone());
            return self.queue(&list, 0..list.ops.len(), &scratch);
        }
        // SAFETY: as in `queue`.
        Ok(unsafe { self.graph(segment)?.launch() }?)
    }

    /// Queues a part of a chunk, with the copies that its experts and its offloaded pages need.
    pub fn run(
        &mut self,
        list: &OpList,
        scratch: &Buffer,
        window: &mut OpenWindow,
        swap: Option<&PageSwap>,
    ) -> Result<()> {
        let mut next = 0;
        for (index, op) in list.ops.iter().enumerate() {
            match (op, swap) {
                (&Op::Experts(op), _) if window.needs_supply() => {
                    self.queue(list, next..index, scratch)?;
                    let mut supplied = OpList::default();
                    supplied.push(list.labels[index], self.experts.supply(window, op)?);
                    self.queue(&supplied, 0..1, scratch)?;
                    self.experts.end_layer(window)?;
                }
                (Op::Attention(op), Some(swap)) => {
                    self.queue(list, next..index, scratch)?;
                    swap.around(op, || self.queue(list, index..index + 1, scratch))?;
                }
                _ => continue,
            }
            next = index + 1;
        }
        self.queue(list, next..list.ops.len(), scratch)
    }

    fn queue(&mut self, list: &OpList, range: Range<usize>, scratch: &Buffer) -> Result<()> {
        let (ops, labels) = (&list.ops[range.clone()], &list.labels[range]);
        // SAFETY: the recorder names only this shard's memory and its open window's, and the table that was last sent
        // names checked sequences, with pages up to their last row or draft. Each allocation waits for this queue.
        unsafe {
            match &mut self.profiler {
                Some(profiler) => profiler.run(&self.device, ops, labels, scratch),
                None => Ok(self.device.run(ops, scratch)?),
            }
        }
    }

    /// Gathers a window's n-gram rows and queues their upload: to a chunk's `room`, or else to the workspace.
    pub fn send_ngrams(&mut self, trigrams: &[Trigram], room: Option<Buffer>) -> Result<()> {
        let Some(gatherer) = &mut self.gatherer else { return Ok(()) };
        let frame = self.program.workspace.frame;
        let room = room.unwrap_or_else(|| self.workspace.memory.slice(frame.ngrams..frame.temporaries));
        let gather = |bytes: &mut [u8]| gatherer.gather(trigrams, &self.device, &self.threads, bytes);
        self.workspace.ngram_staging.send_with(&room, gather)
    }

    /// The residual of a generated window's first rows.
    pub fn residual(&self, rows: usize) -> Buffer {
        self.workspace.memory.part(self.program.workspace.frame.streams, rows * residual_bytes(&self.program.model))
    }

    /// Appends to `output` the first `rows` rows of logits, once the queued work has made them.
    pub fn download_logits(&self, rows: usize, output: &mut Vec<f32>) -> Result<()> {
        let (model, logits) = (&self.program.model, self.workspace.memory.slice(self.program.workspace.logits..));
        let start = output.len();
        output.resize(start + rows * model.vocabulary, 0.0);
        for (row, target) in output[start..].chunks_mut(model.vocabulary).enumerate() {
            self.device.read(&logits.slice(row * logit_width(model) * size_of::<f32>()..), target)?;
        }
        Ok(())
    }

    /// Runs the vision tower between two windows, in the memory that a chunk would borrow.
    pub fn encode(&mut self, pixels: &Pixels) -> Result<Arc<[f32]>> {
        let tower = match (&mut self.tower, &self.program.model.vision) {
            (Some(tower), _) => tower,
            (tower, Some(vision)) => {
                tower.insert(self.threads.install(|| Tower::load_within(vision, &self.device, self.pin_limit))?)
            }
            (_, None) => return Err(RunnerError::NoVisionTower),
        };
        match self.experts.borrow(tower.memory_bytes(pixels))? {
            Some(memory) => {
                self.device.clear(&memory).map_err(Into::into).and_then(|()| tower.encode_in(&memory, pixels))
            }
            None => tower.encode(pixels),
        }
    }
}
