//! The servers that this user is running, so that other commands can use one and not load a second copy of a model.
//!
//! Each server keeps a locked file in `strata/servers` in the user's cache folder. The system drops the lock when the
//! process ends, however it ends, so a file that is not locked is a leftover.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use strata_runtime::runner::DeviceChoice;
use strata_server::{Server, ServerOptions};

use crate::load::Prepared;
use crate::machine;

const VERSION: u32 = 2;

/// What a server says of itself. Its key is never stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct Running {
    version: u32,
    pub url: String,
    pub model: String,
    /// The GPUs that it loaded the model on.
    gpus: Vec<usize>,
}

/// Keeps this process's server listed until it is dropped.
pub struct Announcement {
    _entry: Option<tempfile::NamedTempFile>,
}

fn folder() -> Option<PathBuf> {
    Some(machine::user_cache()?.join("strata").join("servers"))
}

/// Starts a server, and lists it. One that cannot be listed still serves.
pub fn start(options: ServerOptions, prepared: Prepared) -> Result<(Server, Announcement)> {
    let (model, gpus) = (prepared.model.clone(), Arc::new(Mutex::new(Vec::new())));
    let loaded_on = gpus.clone();
    let server = Server::start(options, &model, move || {
        // The server's boxed error would hide the type from which the cure follows.
        let engine = prepared.load().map_err(|error| crate::terminal::describe(&error))?;
        let ordinals = engine.info().devices().iter().filter_map(|part| Some(part.gpu.as_ref()?.ordinal));
        *loaded_on.lock().unwrap_or_else(PoisonError::into_inner) = ordinals.collect();
        Ok(engine)
    })?;
    let gpus = gpus.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let running = Running { version: VERSION, url: local_url(server.address()), model: model.name.clone(), gpus };
    let entry = announce(&running).inspect_err(|error| tracing::debug!("the server is not listed: {error:#}"));
    Ok((server, Announcement { _entry: entry.ok() }))
}

fn announce(running: &Running) -> Result<tempfile::NamedTempFile> {
    let folder = folder().context("there is no home folder")?;
    fs::create_dir_all(&folder)?;
    let mut entry = tempfile::Builder::new().prefix("server-").suffix(".json").tempfile_in(folder)?;
    entry.as_file().lock()?;
    entry.write_all(&serde_json::to_vec(running)?)?;
    Ok(entry)
}

/// The address at which this machine reaches a server of its own.
pub fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("http://{address}")
}

/// The servers that are alive.
pub fn servers() -> Vec<Running> {
    let read = |path: PathBuf| {
        let file = File::open(&path).ok()?;
        // An entry is written after it is locked, so one that can be read and is not locked has outlived its server.
        let running = serde_json::from_reader::<_, Running>(&file).ok().filter(|running| running.version == VERSION)?;
        if file.try_lock_shared().is_ok() {
            fs::remove_file(path).ok();
            return None;
        }
        Some(running)
    };
    let entries = folder().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    entries.filter_map(|entry| read(entry.path())).collect()
}

/// A server that holds a GPU which `device` names, or leaves it none to choose. `is_loaded` tells whether one has not unloaded its model.
pub fn holding(device: DeviceChoice, is_loaded: impl Fn(&Running) -> bool) -> Option<Running> {
    let on_gpus = servers().into_iter().filter(|server| !server.gpus.is_empty() && device.wants_gpu());
    let holders: Vec<_> = on_gpus.filter(is_loaded).collect();
    let holder = |ordinal| holders.iter().find(|server| server.gpus.contains(&ordinal));
    if let named @ [_, ..] = &device.named_gpus()[..] {
        return named.iter().find_map(|&ordinal| holder(ordinal)).cloned();
    }
    let first = holder(0)?;
    let count = strata_kernels::gpus().map_or(0, |gpus| gpus.len());
    (0..count).all(|ordinal| holder(ordinal).is_some()).then(|| first.clone())
}
