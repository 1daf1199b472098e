//! `strata serve`: the HTTP APIs.

use std::net::SocketAddr;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use strata_runtime::{EngineOptions, Request};
use strata_server::{EFFORTS, RequestDefaults, ServerOptions};

use crate::load::{ModelArgs, parse_size};
use crate::reply::ReplyArgs;
use crate::terminal::note;
use crate::{machine, running};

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
    /// List the model under this name, for clients that expect a certain one
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    alias: Option<String>,
    /// The most requests that are answered at once
    #[arg(long, value_name = "N", default_value_t = EngineOptions::default().parallel)]
    parallel: usize,
    /// The most requests that may wait; further ones get a 429
    #[arg(long, value_name = "N", default_value_t = EngineOptions::default().max_queue)]
    max_queue: usize,
    /// RAM for the prefix cache; 0 turns it off
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "8GiB")]
    cache_ram: usize,
    /// Keep the prefix cache in this folder too, so that conversations outlast a restart. It reveals what users wrote
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that the files of --cache-dir may take
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "32GiB", requires = "cache_dir")]
    cache_disk: usize,
    /// RAM for the bodies and replies of requests in progress; further ones get a 429
    #[arg(long, value_name = "SIZE", value_parser = parse_request_ram, default_value = "1GiB")]
    request_ram: usize,
    /// RAM for responses that clients may continue by their ids; 0 stores none
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "256MiB")]
    store_ram: usize,
    /// Close a connection whose client sends or reads nothing for this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds(), default_value_t = ServerOptions::default().client_timeout.as_secs())]
    client_timeout: u64,
    /// Fail /health once work has not advanced for this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds(), default_value_t = ServerOptions::default().stall_timeout.as_secs())]
    stall_timeout: u64,
    /// Free the model's memory after this long without a request; the next one loads it again
    #[arg(long, value_name = "SECONDS")]
    idle_unload: Option<NonZero<u64>>,
    #[command(flatten)]
    reply: ReplyArgs,
    /// How hard the model thinks; a request's own setting wins, as for all in this group
    #[arg(long, value_name = "LEVEL", value_parser = EFFORTS, help_heading = "Reply")]
    reasoning_effort: Option<String>,
    /// Close the thinking after this many tokens
    #[arg(long, value_name = "N", value_parser = crate::sizes::tokens, help_heading = "Reply")]
    thinking_budget: Option<usize>,
    #[command(flatten)]
    model: ModelArgs,
}

/// From a second to a year.
fn seconds() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=365 * 24 * 3600)
}

fn parse_request_ram(text: &str) -> Result<usize> {
    let bytes = parse_size(text)?;
    anyhow::ensure!(bytes >= 4 << 20, "requests need at least 4MiB");
    Ok(bytes)
}

pub fn run(args: Args) -> Result<()> {
    let mut prepared = args.model.prepare()?;
    prepared.options.parallel = args.parallel;
    prepared.options.max_queue = args.max_queue;
    prepared.options.cache_bytes = args.cache_ram;
    prepared.options.cache_dir = args.cache_dir.map(machine::expand_home).transpose()?;
    prepared.options.cache_disk_bytes = args.cache_disk;
    let has_key = args.api_key.is_some();
    let chat = args.reply.chat();
    let (system, thinking) = (chat.messages.first().map(|message| message.text()), chat.thinking);
    let Request { sampling, max_tokens, .. } = args.reply.request(chat.into());
    let (effort, thinking_budget) = (args.reasoning_effort, args.thinking_budget);
    let options = ServerOptions {
        host: args.host,
        port: args.port,
        api_key: args.api_key,
        allow_unauthenticated: args.allow_unauthenticated,
        allowed_hosts: args.allow_host,
        cors_origins: args.cors,
        alias: args.alias,
        defaults: RequestDefaults { sampling, max_tokens, system, thinking, effort, thinking_budget },
        client_timeout: Duration::from_secs(args.client_timeout),
        stall_timeout: Duration::from_secs(args.stall_timeout),
        request_bytes: args.request_ram,
        store_bytes: args.store_ram,
        idle_unload: args.idle_unload.map(|seconds| Duration::from_secs(seconds.get())),
        ..ServerOptions::default()
    };
    let (server, _announcement) = running::start(options, prepared)?;
    note!("{}", directions(server.address(), has_key));
    Ok(server.run()?)
}

fn directions(address: SocketAddr, has_key: bool) -> String {
    let reach = if address.ip().is_loopback() { "this machine only" } else { "open to other machines" };
    let url = running::local_url(address);
    let key = if has_key { "the key you set" } else { "any key" };
    format!(
        "Serving on {url} ({reach})\n  \
         Chat in a browser:  {url}\n  \
         OpenAI clients:     OPENAI_BASE_URL={url}/v1\n  \
         Anthropic clients:  ANTHROPIC_BASE_URL={url}\n  \
         Use any model name and {key}. Ctrl-C stops."
    )
}
