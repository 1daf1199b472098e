//! Holds the engine, gives it up when idle, and loads it again on demand.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use strata_runtime::Engine;

use crate::lock;

/// Why an engine could not be loaded.
pub type LoadError = Box<dyn std::error::Error + Send + Sync>;

type Load = Box<dyn Fn() -> Result<Engine, LoadError> + Send + Sync>;

pub(crate) struct Slot {
    /// Held through a load or an unload, so that two engines never want the device at once.
    load: Mutex<Load>,
    /// Held only for moments, so that health checks and metrics never wait for a load.
    loaded: Mutex<Option<Arc<Loaded>>>,
}

struct Loaded {
    engine: Engine,
    since: Instant,
    last_used: Mutex<Instant>,
}

/// Keeps the engine loaded. Its idle time starts when the last lease is dropped.
pub(crate) struct Lease(Arc<Loaded>);

impl Slot {
    pub fn new(engine: Engine, load: Load) -> Self {
        Self { load: Mutex::new(load), loaded: Mutex::new(Some(Loaded::new(engine))) }
    }

    /// Blocks while the engine is loaded, if it has to be.
    pub fn lease(&self) -> Result<Lease, LoadError> {
        let load = lock(&self.load);
        if let Some(loaded) = &*lock(&self.loaded) {
            return Ok(Lease(loaded.clone()));
        }
        let loaded = Loaded::new(load()?);
        *lock(&self.loaded) = Some(loaded.clone());
        Ok(Lease(loaded))
    }

    /// Looks at the engine if it is loaded, without counting as a use.
    pub fn peek<T>(&self, look: impl FnOnce(&Engine) -> T) -> Option<T> {
        lock(&self.loaded).as_ref().map(|loaded| look(&loaded.engine))
    }

    pub fn loaded_for(&self) -> Duration {
        lock(&self.loaded).as_ref().map_or(Duration::ZERO, |loaded| loaded.since.elapsed())
    }

    pub fn fault(&self) -> Option<String> {
        self.peek(Engine::fault).flatten()
    }

    /// Blocks while the device's memory is freed, and says whether it was.
    pub fn unload_if_idle(&self, limit: Duration) -> bool {
        let _load = lock(&self.load);
        let idle = lock(&self.loaded).take_if(|loaded| {
            Arc::strong_count(loaded) == 1
                && lock(&loaded.last_used).elapsed() >= limit
                && loaded.engine.fault().is_none()
        });
        idle.map(drop).is_some()
    }
}

impl Loaded {
    fn new(engine: Engine) -> Arc<Self> {
        Arc::new(Self { engine, since: Instant::now(), last_used: Mutex::new(Instant::now()) })
    }
}

impl Lease {
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        *lock(&self.0.last_used) = Instant::now();
    }
}
