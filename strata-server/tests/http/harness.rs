//! A server on a free port, and a client for it.

use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::LazyLock;
use std::thread::JoinHandle;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use strata_model::Model;
use strata_runtime::{DeviceChoice, Engine, EngineOptions};
use strata_server::{Server, ServerError, ServerOptions};
use tokio::sync::oneshot;

pub const MINI_NEXT: &str = "../tests/fixtures/mini-next/mini-next-q8_0.gguf";
pub const CONTEXT: usize = 4096;
pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";

/// For the tests that need no settings of their own. They run on it side by side, as users' requests would.
pub static SHARED: LazyLock<Running> = LazyLock::new(|| Running::start(|_, _| ()));

pub struct Running {
    pub address: String,
    agent: ureq::Agent,
    shutdown: Option<oneshot::Sender<()>>,
    thread: JoinHandle<Result<(), ServerError>>,
}

pub struct Answer {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    body: ureq::Body,
}

pub fn try_start(
    path: impl AsRef<Path>,
    set: impl FnOnce(&mut ServerOptions, &mut EngineOptions),
) -> Result<Server, ServerError> {
    try_serve(Model::open(path).unwrap(), set)
}

pub fn try_serve(
    model: Model,
    set: impl FnOnce(&mut ServerOptions, &mut EngineOptions),
) -> Result<Server, ServerError> {
    let (mut options, mut engine) = (ServerOptions { port: 0, ..ServerOptions::default() }, EngineOptions::default());
    engine.runner.device = DeviceChoice::Cpu;
    engine.runner.threads = 1;
    engine.runner.max_context = Some(CONTEXT);
    set(&mut options, &mut engine);
    Server::start(options, &model.clone(), move || Ok(Engine::load(&model, &engine, &|_, _| ())?))
}

impl Running {
    pub fn start(set: impl FnOnce(&mut ServerOptions, &mut EngineOptions)) -> Self {
        Self::serve(try_start(MINI_NEXT, set).unwrap())
    }

    pub fn serve(server: Server) -> Self {
        let address = server.address().to_string();
        let (shutdown, asked) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(server.serve(async { asked.await.unwrap_or_default() }))
        });
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(Duration::from_secs(600))).build().into();
        Self { address, agent, shutdown: Some(shutdown), thread }
    }

    pub fn begin_shutdown(&mut self) {
        self.shutdown.take();
    }

    pub fn join(self) -> Result<(), ServerError> {
        self.thread.join().unwrap()
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let response = match method {
            "POST" => self.agent.run(request.body(body).unwrap()),
            _ => self.agent.run(request.body(()).unwrap()),
        };
        let (head, body) = response.unwrap().into_parts();
        Answer { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], &[])
    }

    /// Posts `body`, with greedy sampling unless it says otherwise.
    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send("POST", path, &[], with(json!({"temperature": 0}), body.clone()).to_string().as_bytes())
    }

    pub fn ask(&self, path: &str, body: &Value) -> Value {
        self.post(path, body).json(200)
    }

    pub fn stream(&self, path: &str, body: &Value) -> Answer {
        let answer = self.post(path, &with(body.clone(), json!({"stream": true})));
        assert!(answer.status == 200, "{}", answer.text());
        assert_eq!(answer.headers["content-type"], "text/event-stream");
        answer
    }

    /// A connection on which these bytes have been sent.
    pub fn connect(&self, bytes: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        socket.write_all(bytes.as_bytes()).unwrap();
        socket
    }

    /// The prompt that a body for Chat Completions makes.
    pub fn prompt(&self, body: &Value) -> String {
        self.ask("/detokenize", &self.ask("/tokenize", body))["content"].as_str().unwrap().into()
    }

    /// The length of the prompt that a body for Messages or Responses makes.
    #[track_caller]
    pub fn count(&self, path: &str, body: &Value) -> u64 {
        let path = if path == MESSAGES { "/v1/messages/count_tokens" } else { "/v1/responses/input_tokens" };
        self.post(path, body).json(200)["input_tokens"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn refusal(&self, path: &str, body: &Value) -> String {
        self.post(path, body).json(400)["error"]["message"].as_str().unwrap().into()
    }

    pub fn metric(&self, name: &str) -> f64 {
        let page = self.get("/metrics").text();
        let line = page.lines().find(|line| line.starts_with(&format!("{name}{{"))).expect(name);
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub fn await_metric(&self, name: &str, value: f64) {
        for _ in 0..6000 {
            if self.metric(name) == value {
                return;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        panic!("{name} never became {value}");
    }
}

impl Answer {
    pub fn text(mut self) -> String {
        self.body.read_to_string().unwrap()
    }

    #[track_caller]
    pub fn json(self, status: u16) -> Value {
        let (actual, text) = (self.status, self.text());
        assert_eq!(actual, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The lines as they arrive. Dropping them hangs up.
    pub fn lines(self) -> impl Iterator<Item = String> {
        BufReader::new(self.body.into_reader()).lines().map(Result::unwrap)
    }

    /// All events, after checking that they are either named after their types or end with `[DONE]`.
    pub fn events(self) -> Vec<Value> {
        let lines: Vec<String> = self.lines().collect();
        let after = |prefix| lines.iter().filter_map(move |line| line.strip_prefix(prefix));
        let (names, mut data): (Vec<_>, Vec<_>) = (after("event: ").collect(), after("data: ").collect());
        if names.is_empty() {
            assert_eq!(data.pop(), Some("[DONE]"));
        }
        let events: Vec<Value> = data.iter().map(|data| serde_json::from_str(data).unwrap()).collect();
        assert_eq!(names, events.iter().filter_map(|event| event["type"].as_str()).collect::<Vec<_>>());
        events
    }
}

/// `base` with the fields of `more`.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

pub fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

pub fn assistant(text: &str) -> Value {
    json!({"role": "assistant", "content": text})
}

/// A request as it goes over the wire, which promises `missing` more bytes than it has.
pub fn raw_post(path: &str, body: &str, missing: usize) -> String {
    format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len() + missing)
}

pub fn data_url(media_type: &str, file: impl AsRef<[u8]>) -> String {
    format!("data:{media_type};base64,{}", STANDARD.encode(file))
}

/// A PNG of one colour, which no other `number` gives.
pub fn photo(number: u32, width: u32, height: u32) -> Vec<u8> {
    let [red, green, blue, _] = number.to_le_bytes();
    let (picture, mut file) =
        (image::RgbImage::from_pixel(width, height, [red, green, blue].into()), Cursor::default());
    picture.write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

/// A question without thinking, which Chat Completions and Messages both take.
pub fn question(text: &str) -> Value {
    json!({"messages": [user(text)], "reasoning_effort": "none"})
}

/// The strings at `pointer` in those events that have one, joined.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// The events' types, with runs of one type counted once and heartbeats left out.
pub fn types(events: &[Value]) -> Vec<&str> {
    let types = events.iter().map(|event| event["type"].as_str().unwrap());
    let mut types: Vec<_> = types.filter(|&name| name != "ping" && name != "response.in_progress").collect();
    types.dedup();
    types
}

/// One of the functions that mini-next knows, with its schema under `schema_key`.
pub fn function(name: &str, schema_key: &str) -> Value {
    let (description, properties) = match name {
        "get_weather" => {
            ("Get the weather forecast for a city.", json!({"city": {"type": "string"}, "days": {"type": "integer"}}))
        }
        "write_file" => ("Write text to a file.", json!({"path": {"type": "string"}, "content": {"type": "string"}})),
        _ => ("Get the current time.", json!({})),
    };
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    let schema = json!({"type": "object", "properties": properties, "required": required});
    json!({"name": name, "description": description, schema_key: schema})
}

pub fn chat_tool(name: &str) -> Value {
    json!({"type": "function", "function": function(name, "parameters")})
}

/// About `sentences` times ten tokens that ask nothing.
pub fn filler(sentences: usize) -> String {
    "The quiet sailor looked at the distant lighthouse. ".repeat(sentences)
}
