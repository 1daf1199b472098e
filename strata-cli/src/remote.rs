//! A running server, through OpenAI's API: what it serves, and its replies as the engine's events.

use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use strata_model::Delta;
use strata_runtime::{Event, Finish, FinishReason, Input, Request, Timings, Usage};
use ureq::http::{Response, StatusCode, Uri};

use crate::load::ModelArgs;
use crate::running::{self, Running};
use crate::terminal::{self, printable};
use crate::transcript;

/// For a question about the server itself.
const SHORT_PATIENCE: Duration = Duration::from_secs(15);
/// A stream has heartbeats, but its headers wait for a server that must load its model again.
const LONG_PATIENCE: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// Use the model of this running server, such as http://127.0.0.1:8080
    #[arg(long, value_name = "URL", conflicts_with_all = ModelArgs::ids())]
    server: Option<String>,
    /// That server's key
    #[arg(long, value_name = "KEY", env = "STRATA_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

impl ServerArgs {
    pub fn is_named(&self) -> bool {
        self.server.is_some()
    }

    /// The server that was named, if one was.
    pub fn named(&self) -> Result<Option<Remote>> {
        self.server.as_deref().map(|url| self.connect(url)).transpose()
    }

    pub fn connect(&self, url: &str) -> Result<Remote> {
        Remote::connect(Connection::new(url, self.api_key.clone())?)
    }

    /// If a local server holds the GPU that `model` would load on, offers that server, and otherwise refuses.
    pub fn offer_holder(&self, model: &ModelArgs) -> Result<Option<Remote>> {
        let is_loaded = |server: &Running| has_model_loaded(&server.url) == Some(true);
        // Whoever gives a share of the GPU means to share it.
        let holder = model.vram.is_empty().then(|| running::holding(model.device, is_loaded)).flatten();
        let Some(Running { url, model, .. }) = holder else { return Ok(None) };
        let fact = format!("a Strata server at {url} holds the GPU, with {}", printable(&model));
        ensure!(
            terminal::confirm(&format!("Nothing was loaded, since {fact}. Use that server?"))?,
            "{fact}; use it with `--server {url}`, or stop it, or load beside it with --device cpu or --vram SIZE"
        );
        self.connect(&url).map(Some)
    }
}

/// Whether the server at `url` has its model in memory; none if no Strata server is there. This needs no key.
pub fn has_model_loaded(url: &str) -> Option<bool> {
    Connection::new(url, None).ok()?.get("/health").ok()?["loaded"].as_bool()
}

pub struct Connection {
    agent: ureq::Agent,
    /// Without `/v1`.
    pub url: String,
    pub key: Option<String>,
    /// The server's host, if that is this machine, which no proxy can reach.
    pub loopback: Option<String>,
}

impl Connection {
    fn new(url: &str, key: Option<String>) -> Result<Self> {
        let base = url.trim_end_matches('/').trim_end_matches("/v1");
        let base = if base.contains("://") { base.to_owned() } else { format!("http://{base}") };
        let host = base.parse::<Uri>().ok().and_then(|uri| Some(uri.host()?.trim_matches(['[', ']']).to_owned()));
        let host = host.with_context(|| format!("`{url}` is not a server's address, such as http://127.0.0.1:8080"))?;
        // A key that was read from a file may bring its line end, which no header can hold.
        let key = key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        let is_local = |ip: IpAddr| ip.is_loopback() || ip.is_unspecified();
        let loopback = (host == "localhost" || host.parse().is_ok_and(is_local)).then_some(host);
        let proxy = ureq::Proxy::try_from_env().filter(|_| loopback.is_none());
        let config = crate::http::config().proxy(proxy).timeout_per_read(Some(LONG_PATIENCE));
        Ok(Self { agent: config.build().into(), url: base, key, loopback })
    }

    fn get(&self, route: &str) -> Result<Value> {
        let request = self.agent.get(format!("{}{route}", self.url)).config().timeout_global(Some(SHORT_PATIENCE));
        let mut response = self.accept(self.with_key(request.build()).call())?;
        response.body_mut().read_json().with_context(|| self.not_ours())
    }

    fn post(&self, route: &str, body: &Value) -> Result<Response<ureq::Body>> {
        self.accept(self.with_key(self.agent.post(format!("{}{route}", self.url))).send_json(body))
    }

    fn with_key<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        self.key.iter().fold(request, |request, key| request.header("authorization", format!("Bearer {key}")))
    }

    fn accept(&self, sent: Result<Response<ureq::Body>, ureq::Error>) -> Result<Response<ureq::Body>> {
        let url = &self.url;
        let mut response = sent.map_err(|cause| anyhow!("cannot reach {url} ({cause}); start `strata serve` there"))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        if status == StatusCode::UNAUTHORIZED {
            let fault = if self.key.is_some() { "has another key than the one given" } else { "wants its key" };
            bail!("{url} {fault}; set STRATA_API_KEY, or pass --api-key");
        }
        let body: Value = response.body_mut().read_json().unwrap_or_default();
        let reason = body["error"]["message"].as_str().with_context(|| self.not_ours())?;
        bail!("{url} answered {status}: {reason}")
    }

    fn not_ours(&self) -> String {
        format!("{} does not answer as a Strata server; check its address and port", self.url)
    }
}

/// A server that has answered, and the model that it serves.
pub struct Remote {
    pub connection: Connection,
    pub model: String,
    pub context: u64,
}

impl Remote {
    fn connect(connection: Connection) -> Result<Self> {
        let entry = &connection.get("/v1/models")?["data"][0];
        let described = entry["id"].as_str().zip(entry["max_model_len"].as_u64());
        let (model, context) = described.with_context(|| connection.not_ours())?;
        Ok(Self { model: printable(model), context, connection })
    }

    /// Sends a request. Its events end early once `interrupted` is set, and dropping them cancels it.
    pub fn submit<'a>(
        &self,
        request: &Request,
        interrupted: &'a AtomicBool,
    ) -> Result<impl Iterator<Item = Result<Event>> + use<'a>> {
        let (route, body) = self.body(request)?;
        let lines = BufReader::new(self.connection.post(route, &body)?.into_body().into_reader()).lines();
        let mut reason = FinishReason::Stop;
        let mut is_finished = false;
        let lines = lines.map(Some).chain([None]).take_while(|_| !interrupted.load(Ordering::Relaxed));
        Ok(lines.filter_map(move |line| match line {
            _ if is_finished => None,
            Some(Ok(line)) => {
                let event = read_chunk(line.strip_prefix("data: ").filter(|data| *data != "[DONE]")?, &mut reason);
                is_finished = matches!(event, Ok(Some(Event::Finished(_))));
                event.transpose()
            }
            Some(Err(cause)) => Some(Err(anyhow!("the server's reply broke off ({cause})"))),
            None => Some(Err(anyhow!("the server's reply broke off"))),
        }))
    }

    fn body(&self, request: &Request) -> Result<(&'static str, Value)> {
        let sampling = &request.sampling;
        let format = |schema| json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
        let mut body = json!({
            "model": self.model, "stream": true, "stream_options": {"include_usage": true},
            "max_tokens": request.max_tokens, "ignore_eos": request.ignore_eos,
            "response_format": request.json_schema.as_ref().map(format),
            "temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p,
            "min_p": sampling.min_p, "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty, "repetition_penalty": sampling.repetition_penalty,
            "seed": sampling.seed,
        });
        body["prompt"] = match &request.input {
            Input::Chat(chat) => {
                body["messages"] = json!(transcript::turns(&chat.messages));
                body["enable_thinking"] = json!(chat.thinking);
                return Ok(("/v1/chat/completions", body));
            }
            Input::Text(text) => json!(text),
            Input::Tokens(tokens) => json!(tokens),
            _ => bail!("this kind of prompt cannot be sent to a server"),
        };
        // Left out, it would be 16.
        body["max_tokens"] = request.max_tokens.map_or(json!(self.context), |limit| json!(limit));
        Ok(("/v1/completions", body))
    }
}

/// The event in one chunk of a stream. The reason for the end comes a chunk before the counts, and waits in `reason`.
fn read_chunk(chunk: &str, reason: &mut FinishReason) -> Result<Option<Event>> {
    let chunk: Value = serde_json::from_str(chunk).context("the server's reply is not JSON")?;
    if let Some(message) = chunk["error"]["message"].as_str() {
        bail!("the server failed: {message}");
    }
    let (choice, usage, timings) = (&chunk["choices"][0], &chunk["usage"], &chunk["timings"]);
    if choice["finish_reason"] == "length" {
        *reason = FinishReason::Length;
    }
    if usage.is_object() {
        let count = |value: &Value| value.as_u64().unwrap_or(0) as usize;
        let time = |name: &str| Duration::from_micros((1e3 * timings[name].as_f64().unwrap_or(0.0)) as u64);
        let prompt_tokens = count(&usage["prompt_tokens"]);
        let usage = Usage {
            prompt_tokens,
            cached_tokens: count(&timings["cache_n"]).min(prompt_tokens),
            output_tokens: count(&usage["completion_tokens"]),
            drafts_offered: count(&timings["draft_n"]),
            drafts_accepted: count(&timings["draft_n_accepted"]),
            ..Usage::default()
        };
        let timings = Timings { prompt: time("prompt_ms"), generation: time("predicted_ms"), ..Timings::default() };
        return Ok(Some(Event::Finished(Finish { reason: reason.clone(), usage, timings })));
    }
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let answer = text(&choice["delta"]["content"]).or(text(&choice["text"])).map(Delta::Text);
    Ok(text(&choice["delta"]["reasoning_content"]).map(Delta::Reasoning).or(answer).map(Event::Delta))
}
