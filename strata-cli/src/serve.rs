//! `strata serve`: the HTTP APIs.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::time::Duration;

use anyhow::Result;
use strata_runtime::EngineOptions;
use strata_server::{Server, ServerOptions};

use crate::load::{ModelArgs, parse_size};
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on. Any but loopback needs --api-key or --allow-unauthenticated
    #[arg(long, default_value_t = ServerOptions::default().host)]
    host: String,
    /// The port; 0 takes any free one
    #[arg(long, default_value_t = ServerOptions::default().port)]
    port: u16,
    /// The key that requests must carry
    #[arg(long, value_name = "KEY", env = "STRATA_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Serve other machines without a key
    #[arg(long)]
    allow_unauthenticated: bool,
    /// Accept this name in the Host header, besides localhost and IP addresses (repeatable)
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// Let web pages of this origin call the server, such as http://localhost:3000 (repeatable)
    #[arg(long, value_name = "ORIGIN")]
    cors: Vec<String>,
    /// The most requests that are answered at once
    #[arg(long, value_name = "N", default_value_t = EngineOptions::default().parallel)]
    parallel: usize,
    /// The most requests that may wait; further ones get a 429
    #[arg(long, value_name = "N", default_value_t = EngineOptions::default().max_queue)]
    max_queue: usize,
    /// RAM for conversations that have lost their place on the device; 0 turns the prefix cache off
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "8GiB")]
    cache_ram: usize,
    /// Free the model's memory after this long without a request; the next one loads it again
    #[arg(long, value_name = "SECONDS")]
    idle_unload: Option<NonZero<u64>>,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let mut prepared = args.model.prepare()?;
    prepared.options.parallel = args.parallel;
    prepared.options.max_queue = args.max_queue;
    prepared.options.cache_bytes = args.cache_ram;
    let has_key = args.api_key.is_some();
    let options = ServerOptions {
        host: args.host,
        port: args.port,
        api_key: args.api_key,
        allow_unauthenticated: args.allow_unauthenticated,
        allowed_hosts: args.allow_host,
        cors_origins: args.cors,
        idle_unload: args.idle_unload.map(|seconds| Duration::from_secs(seconds.get())),
        ..ServerOptions::default()
    };
    let model = prepared.model.clone();
    let server = Server::start(options, &model, move || Ok(prepared.load()?))?;
    note!("{}", directions(server.address(), has_key));
    Ok(server.run()?)
}

fn directions(mut address: SocketAddr, has_key: bool) -> String {
    let reach = if address.ip().is_loopback() { "this machine only" } else { "open to other machines" };
    if address.ip().is_unspecified() {
        address.set_ip(IpAddr::V4(Ipv4Addr::LOCALHOST));
    }
    let key = if has_key { "the key you set" } else { "any key" };
    format!(
        "Serving on http://{address} ({reach})\n  \
         Chat in a browser:  http://{address}\n  \
         OpenAI clients:     OPENAI_BASE_URL=http://{address}/v1\n  \
         Anthropic clients:  ANTHROPIC_BASE_URL=http://{address}\n  \
         Use any model name and {key}. Ctrl-C stops."
    )
}
