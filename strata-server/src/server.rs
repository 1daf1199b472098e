//! The server's life: binding, supervising the engine and shutting down.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use strata_model::{ChatError, Model};
use strata_runtime::{Engine, Request};
use tokio::sync::oneshot;

use crate::app::{App, unix_time};
use crate::budget::Budget;
use crate::guard::Guard;
use crate::log::Log;
use crate::metrics::Metrics;
use crate::slot::{LoadError, Slot};
use crate::store::Store;
use crate::workers::Workers;
use crate::{EFFORTS, RequestDefaults, ServerOptions, allocator, api, connections};

/// How long the requests that a fault has failed get to deliver their errors.
const FAULT_GRACE: Duration = Duration::from_secs(3);
/// How often signals, faults and idleness are looked for.
const WATCH_PERIOD: Duration = Duration::from_millis(100);

/// Why a server could not start, or had to end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServerError {
    /// The address is unknown, taken or not ours.
    #[error("cannot listen on {address} ({cause})")]
    Listen {
        /// The host and port that were asked for.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
    /// Other machines could connect, and nothing would keep them out.
    #[error("other machines can reach {0}, and no API key keeps them out")]
    Exposed(SocketAddr),
    /// The key is empty or could not be sent in a header.
    #[error("the API key must be one or more printable ASCII characters, without spaces")]
    BadKey,
    /// One of the defaults for requests is out of range.
    #[error("{0}")]
    BadDefault(String),
    /// The model's template does not compile.
    #[error(transparent)]
    Chat(#[from] ChatError),
    /// The engine could not be loaded.
    #[error(transparent)]
    Load(LoadError),
    /// The device failed, or a file of the model changed. Only a new process can serve again.
    #[error("the engine failed, so the server ends and must be restarted: {0}")]
    Fault(String),
    /// The system refused a thread, a signal handler or a socket option.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A bound port and a loaded model.
pub struct Server {
    listeners: Vec<TcpListener>,
    address: SocketAddr,
    guard: Arc<Guard>,
    app: Arc<App>,
}

impl Server {
    /// Binds the port, then calls `load` for an engine of `model`. It is called again after each idle unload.
    pub fn start(
        options: ServerOptions,
        model: &Model,
        load: impl Fn() -> Result<Engine, LoadError> + Send + Sync + 'static,
    ) -> Result<Self, ServerError> {
        let failed = |cause| ServerError::Listen { address: format!("{}:{}", options.host, options.port), cause };
        let candidates: Vec<_> = (options.host.as_str(), options.port).to_socket_addrs().map_err(failed)?.collect();
        let guard = Arc::new(Guard::new(&options, &candidates)?);
        let listeners = connections::bind(&candidates).map_err(failed)?;

        let template = model.chat_template()?;
        let engine = load().map_err(ServerError::Load)?;
        check_defaults(&options.defaults, &engine).map_err(ServerError::BadDefault)?;
        let name = options.alias.clone().unwrap_or_else(|| model.name.clone());
        let app = Arc::new(App {
            started: unix_time(),
            context: engine.info().context,
            has_vision: model.vision.is_some(),
            max_picture_pixels: engine.options().max_picture_pixels,
            tokenizer: engine.tokenizer().clone(),
            template_caps: api::template_caps(&engine, template.as_ref()),
            template,
            slot: Slot::new(engine, Box::new(load)),
            metrics: Metrics::new(&name),
            log: Log::start()?,
            workers: Workers::new(),
            budget: Budget::new(options.request_bytes),
            store: Store::new(options.store_bytes),
            name,
            options,
        });
        Ok(Self { address: listeners[0].local_addr()?, listeners, guard, app })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves on threads of its own until SIGTERM or Ctrl-C, then lets running answers end. A second signal ends them.
    pub fn run(self) -> Result<(), ServerError> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let signalled = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, signalled.clone())?;
        }
        let next_signal = async || {
            while !signalled.swap(false, Ordering::Relaxed) {
                tokio::time::sleep(WATCH_PERIOD).await;
            }
        };
        let app = self.app.clone();
        let result = runtime.block_on(async {
            let (drain, draining) = oneshot::channel();
            let twice = async {
                next_signal().await;
                app.log.info("Stopping once the running answers end. A second Ctrl-C stops at once.".into());
                drain.send(()).ok();
                next_signal().await;
            };
            tokio::select! {
                result = self.serve(async { draining.await.unwrap_or_default() }) => result,
                () = twice => Ok(()),
            }
        });
        runtime.shutdown_timeout(FAULT_GRACE);
        app.log.flush();
        result
    }

    /// Serves on the caller's tokio runtime until `shutdown` completes and the running answers have ended.
    ///
    /// With glibc, this also tells the process's allocator to give large freed blocks back to the system.
    pub async fn serve(self, shutdown: impl Future<Output = ()> + Send + 'static) -> Result<(), ServerError> {
        allocator::keep_little();
        let router = api::router(self.app.clone(), self.guard);
        let (report_fault, fault_reported) = oneshot::channel();
        let stop_accepting = async {
            tokio::select! {
                () = shutdown => (),
                _ = fault_reported => (),
            }
        };
        let timeout = self.app.options.client_timeout;
        let mut serving = std::pin::pin!(connections::serve(self.listeners, router, timeout, stop_accepting));
        let fault = tokio::select! {
            served = &mut serving => {
                return self.app.slot.fault().map_or(Ok(served?), |fault| Err(ServerError::Fault(fault)));
            }
            fault = supervise(&self.app) => fault,
        };
        report_fault.send(()).ok();
        tokio::time::timeout(FAULT_GRACE, serving).await.ok();
        Err(ServerError::Fault(fault))
    }
}

/// A default that is out of range would fail every request that relies on it.
fn check_defaults(defaults: &RequestDefaults, engine: &Engine) -> Result<(), String> {
    if defaults.effort.as_deref().is_some_and(|effort| !EFFORTS.contains(&effort)) {
        return Err(format!("the reasoning effort must be one of {}", EFFORTS.join(", ")));
    }
    let (sampling, max_tokens) = (defaults.sampling.clone(), defaults.max_tokens);
    let request = Request { sampling, max_tokens, ..Request::new(Vec::new()) };
    engine.check_settings(&request).map_err(|error| error.to_string())
}

/// Unloads the engine whenever it is idle, and returns once it has failed.
async fn supervise(app: &Arc<App>) -> String {
    loop {
        tokio::time::sleep(WATCH_PERIOD).await;
        if let Some(fault) = app.slot.fault() {
            return fault;
        }
        if let Some(limit) = app.options.idle_unload {
            let shared = app.clone();
            if let Ok(true) = tokio::task::spawn_blocking(move || shared.slot.unload_if_idle(limit)).await {
                app.log.info("idle: the model is unloaded until the next request".into());
            }
        }
    }
}
