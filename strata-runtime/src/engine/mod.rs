//! The engine: owns the thread that drives the device, and takes requests from any other.

pub(crate) mod defaults;
mod generation;
mod prepare;
mod rules;

use std::iter::repeat_n;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub use generation::Generation;
use prepare::Frontend;
use strata_kernels::ops::{MAX_PLACED_ROWS, ROW_TILE};
use strata_model::{Chat, Model, Pixels, ReplyOptions, ReplyParser, Tokenizer};

use crate::constraint::Constraint;
use crate::disk::DiskCache;
use crate::drafting::Drafter;
use crate::error::invalid;
use crate::prompt::Prompt;
use crate::runner::{LoadProgress, Runner, RunnerError, RunnerInfo, RunnerOptions, Sampling, check_tokens};
use crate::scheduler::{Job, Limits, Scheduler, SharedStats};
use crate::{Error, Input, Request, Result, Stats};

/// The most that finished conversations may hold while they wait to be tokenised for the prefix cache.
const MAX_REMEMBERING_BYTES: usize = 64 << 20;

/// How an [`Engine`] is set up. Only the runner's options and the picture size can change a reply.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// The device and the context.
    pub runner: RunnerOptions,
    /// The most rows that one request has in a window, from 1 to 8. One turns drafts off.
    pub spec: usize,
    /// Whether drafts are also looked up in the context.
    pub lookup: bool,
    /// The most requests that run at once, from 1 to 128.
    pub parallel: usize,
    /// The most requests that may wait beyond those.
    pub max_queue: usize,
    /// The RAM that the prefix cache may take. Zero turns the cache off.
    pub cache_bytes: usize,
    /// A folder in which the prefix cache also keeps conversations, for later engines. They reveal what users wrote.
    pub cache_dir: Option<PathBuf>,
    /// The most that its files may take, together with those of other engines and models.
    pub cache_disk_bytes: usize,
    /// Larger pictures are shrunk to this many pixels, of which 1,024 make a token.
    pub max_picture_pixels: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            runner: RunnerOptions::default(),
            spec: ROW_TILE as usize,
            lookup: true,
            parallel: 32,
            max_queue: 256,
            cache_bytes: 8 << 30,
            cache_dir: None,
            cache_disk_bytes: 32 << 30,
            max_picture_pixels: Pixels::USUAL,
        }
    }
}

impl EngineOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let ranges = [
            ("spec", self.spec, 1, ROW_TILE as usize),
            ("parallel", self.parallel, 1, MAX_PLACED_ROWS as usize),
            ("max_picture_pixels", self.max_picture_pixels, Pixels::LEAST, Pixels::MOST),
        ];
        for (name, value, least, most) in ranges {
            if !(least..=most).contains(&value) {
                return Err(Error::OptionOutOfRange { name, value, least, most });
            }
        }
        Ok(())
    }
}

/// A loaded model that serves requests, many at once.
///
/// Dropping it ends the requests that are left with [`Error::Stopped`], and frees the device before it returns.
/// With a [`EngineOptions::cache_dir`], it first writes the conversations that are not there yet.
pub struct Engine {
    shared: Arc<Shared>,
    info: RunnerInfo,
    options: EngineOptions,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    frontend: Frontend,
    commands: flume::Sender<Command>,
    requests: AtomicUsize,
    remembering_bytes: AtomicUsize,
    stats: SharedStats,
    fault: OnceLock<String>,
}

enum Command {
    Start(Vec<Job>),
    Remember(Prompt),
    Stop,
}

/// One request's place among those running or waiting.
struct Ticket(Arc<Shared>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Engine {
    /// Loads a model onto its device.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        Self::load(model, options, &|_, _| {})
    }

    /// Like [`Self::new`], and reports how far it has come.
    pub fn load(model: &Model, options: &EngineOptions, progress: LoadProgress) -> Result<Self> {
        options.check()?;
        let folder = DiskCache::open_folder(options)?;
        let (frontend, runner) = thread::scope(|scope| {
            let frontend = scope.spawn(|| Frontend::new(model, options.max_picture_pixels));
            let runner = Runner::load(model, &options.runner, progress);
            (frontend.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), runner)
        });
        let (frontend, mut runner) = (frontend?, runner?);
        let info = runner.info().clone();
        let limits = Limits::new(&info, options);
        let disk = folder.map(|folder| DiskCache::new(folder, &runner, options)).transpose()?;

        let (commands, inbox) = flume::unbounded();
        let shared = Arc::new(Shared {
            frontend,
            commands,
            requests: 0.into(),
            remembering_bytes: 0.into(),
            stats: SharedStats::default(),
            fault: OnceLock::new(),
        });
        let for_thread = shared.clone();
        let work = move || {
            let mut scheduler = Scheduler::new(&mut runner, limits, for_thread.stats.clone());
            scheduler.use_disk(disk);
            let fault = match catch_unwind(AssertUnwindSafe(|| drive(&mut scheduler, &inbox))) {
                Ok(Ok(())) => return,
                Ok(Err(error)) => scheduler.backend().blame(error).to_string(),
                Err(_) => "the device thread panicked".into(),
            };
            // Requests learn of a fault when the scheduler is dropped, so it must be on record first.
            for_thread.fault.get_or_init(|| fault);
            drop(scheduler);
            // A closed channel would keep the jobs that are in it, and their callers would wait for ever.
            inbox.iter().take_while(|command| !matches!(command, Command::Stop)).for_each(drop);
        };
        let thread = thread::Builder::new().name("strata-device".into()).spawn(work);
        let thread = Some(thread.map_err(|error| Error::Stopped(error.to_string()))?);
        Ok(Self { shared, info, options: options.clone(), thread })
    }

    /// The device, the context and where the weights are.
    pub fn info(&self) -> &RunnerInfo {
        &self.info
    }

    /// The options that it was loaded with.
    pub fn options(&self) -> &EngineOptions {
        &self.options
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.shared.frontend.tokenizer
    }

    /// The length of the prompt that an input makes.
    pub fn count_tokens(&self, input: &Input) -> Result<usize> {
        let frontend = &self.shared.frontend;
        frontend.gallery.length(&frontend.prompt(input)?)
    }

    /// Checks a request and queues it. Its text, pictures and grammar are prepared on this thread.
    pub fn submit(&self, request: Request) -> Result<Generation> {
        Ok(self.submit_many(request, 1)?.remove(0))
    }

    /// Queues `replies` replies to one request, which share one reading of its prompt.
    ///
    /// Each counts as a request, and has the next seed. Only the first reports the prompt's log probabilities.
    pub fn submit_many(&self, request: Request, replies: usize) -> Result<Vec<Generation>> {
        let Self { shared, options, .. } = self;
        let places = options.parallel.saturating_add(options.max_queue);
        if !(1..=places).contains(&replies) {
            return Err(invalid(format!("{replies} replies were asked for, but there are places for 1 to {places}")));
        }
        let take_place = |_| {
            let (ahead, ticket) = (shared.requests.fetch_add(1, Ordering::Relaxed), Ticket(shared.clone()));
            (ahead < places).then_some(ticket).ok_or(Error::QueueFull { limit: options.max_queue })
        };
        let tickets = (0..replies).map(take_place).collect::<Result<Vec<_>>>()?;
        if self.fault().is_some() {
            return Err(shared.stopped());
        }
        let frontend = &shared.frontend;
        frontend.check(&request)?;
        let prompt = frontend.prompt(&request.input)?;
        let (length, context) = (frontend.gallery.length(&prompt)?, self.info.context);
        if length == 0 {
            return Err(invalid("the prompt is empty"));
        }
        if length >= context {
            return Err(Error::ContextOverflow { prompt: length, context });
        }
        check_tokens(prompt.tokens.iter().copied(), self.info.vocabulary)?;

        let rules = frontend.rules(&request, &prompt)?;
        let reply = ReplyOptions {
            thinking: prompt.thinking,
            tools: rules::callable(&request).cloned().collect(),
            stop: request.stop.clone(),
            min_tokens: request.min_tokens,
            raw: !matches!(request.input, Input::Chat(_)),
        };
        let sampling = frontend.sampling(&request, &prompt)?;
        let prompt = Arc::new(frontend.gallery.expand(prompt)?);
        let mut chat = match request.input {
            Input::Chat(chat) if options.cache_bytes > 0 && request.prefix_cache => Some(chat),
            _ => None,
        };
        let (mut jobs, mut generations) = (Vec::new(), Vec::new());
        for (index, (ticket, (rules, reply))) in (0..).zip(tickets.into_iter().zip(repeat_n((rules, reply), replies))) {
            let (updates, receiver) = flume::unbounded();
            jobs.push(Job {
                prompt: prompt.clone(),
                max_tokens: request.max_tokens.unwrap_or(usize::MAX).min(context - length),
                sampling: Sampling { seed: sampling.seed.wrapping_add(index), ..sampling.clone() },
                stop_tokens: rules.stop_tokens.clone(),
                constraint: Some(Constraint::new(rules)),
                prompt_logprobs: request.prompt_logprobs.filter(|_| index == 0),
                prefix_cache: request.prefix_cache,
                drafter: Drafter::new(&prompt.tokens, options.lookup && options.spec > 1),
                updates,
            });
            let parser = ReplyParser::new(frontend.tokenizer.clone(), reply);
            generations.push(Generation::new(
                ticket,
                receiver,
                parser,
                chat.take(),
                length,
                request.prompt_logprobs.is_some(),
            ));
        }
        shared.commands.send(Command::Start(jobs)).map_err(|_| shared.stopped())?;
        Ok(generations)
    }

    /// Reads a conversation into the prefix cache in the background. That happens by itself after an answer that the
    /// model ended; this is for one that was cut short and will be kept.
    pub fn remember(&self, chat: Chat) {
        if self.options.cache_bytes > 0 {
            self.shared.remember(chat);
        }
    }

    /// The load and the totals, as of the device's last step.
    pub fn stats(&self) -> Stats {
        self.shared.stats.get()
    }

    /// How long the device has had work without finishing a step of it. Zero while it is idle.
    pub fn stalled_for(&self) -> Duration {
        self.shared.stats.stalled_for()
    }

    /// Checks the settings of a request, whatever its prompt may be.
    pub fn check_settings(&self, request: &Request) -> Result<()> {
        self.shared.frontend.check(request)?;
        self.shared.frontend.sampling(request, &strata_model::Prompt::default()).map(drop)
    }

    /// Checks that a picture file can be decoded. A request that then shows it does not repeat the work.
    pub fn check_picture(&self, file: &[u8]) -> Result<()> {
        self.shared.frontend.gallery.check(file)
    }

    /// What went wrong, if the device has failed. Every request then fails, and only a new process can go on.
    pub fn fault(&self) -> Option<String> {
        self.shared.fault.get().cloned()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shared.commands.send(Command::Stop).ok();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn stopped(&self) -> Error {
        Error::Stopped(self.fault.get().map_or("it was unloaded", String::as_str).into())
    }

    /// Has a conversation that ends with an answer read into the prefix cache. Neither the caller nor the device waits.
    fn remember(self: &Arc<Self>, chat: Chat) {
        let (shared, bytes) = (self.clone(), chat.text_bytes() + chat.picture_bytes());
        let admit = |waiting| Some(waiting + bytes).filter(|&sum| sum <= MAX_REMEMBERING_BYTES);
        if self.remembering_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit).is_err() {
            return;
        }
        rayon::spawn(move || {
            if let Ok(history) = shared.frontend.history(&chat) {
                shared.commands.send(Command::Remember(history)).ok();
            }
            shared.remembering_bytes.fetch_sub(bytes, Ordering::Relaxed);
        });
    }
}

/// The device thread: steps while there is work, and sleeps until a command comes when there is none.
fn drive(scheduler: &mut Scheduler<Runner>, inbox: &flume::Receiver<Command>) -> Result<(), RunnerError> {
    loop {
        let busy = scheduler.step()?;
        let awaited = match scheduler.tend_disk()? {
            _ if busy => None,
            Some(pause) => inbox.recv_timeout(pause).ok(),
            None => inbox.recv().ok(),
        };
        for command in awaited.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Start(jobs) => jobs.into_iter().for_each(|job| scheduler.add(job)),
                Command::Remember(history) => scheduler.remember(history),
                Command::Stop => {
                    // A fault here must not be taken for one after which a stop is still to come.
                    scheduler
                        .flush()
                        .unwrap_or_else(|error| tracing::warn!("some conversations were not saved: {error}"));
                    return Ok(());
                }
            }
        }
    }
}
