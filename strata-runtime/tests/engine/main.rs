//! The engine as a library's user sees it, on a tiny trained model.

mod calls;
mod constraints;
mod disk;
mod drawn_schemas;
mod evaluation;
mod exactness;
mod grammars;
mod measuring;
mod pictures;
mod requests;

use serde_json::{Value, json};
use strata_model::{Chat, Message, Model, Role, Tool};
use strata_runtime::{DeviceChoice, Engine, EngineOptions, Finish, Request, RunnerOptions, SamplingOptions};
use strata_tests::{MINI_NEXT, fixture, on_each_device};

fn model() -> Model {
    Model::open(fixture(MINI_NEXT)).unwrap()
}

fn options(device: DeviceChoice) -> EngineOptions {
    let runner = RunnerOptions { threads: 1, sequence_memory: Some(1 << 30), ..strata_tests::options_for!(device) };
    EngineOptions { runner, ..EngineOptions::default() }
}

fn load(options: &EngineOptions) -> Engine {
    Engine::load(&model(), options, &|_, _| {}).unwrap()
}

fn engine() -> Engine {
    load(&options(DeviceChoice::Cpu))
}

fn chat(question: &str, thinking: bool) -> Chat {
    Chat { messages: vec![Message::new(Role::User, question)], thinking: Some(thinking), ..Chat::default() }
}

fn greedy(chat: Chat) -> Request {
    Request { sampling: SamplingOptions::greedy(), max_tokens: Some(300), ..Request::new(chat) }
}

fn tool(name: &str, description: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), description: description.into(), parameters }
}

fn weather() -> Tool {
    let properties = json!({ "city": { "type": "string" }, "days": { "type": "integer" } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["city", "days"] });
    tool("get_weather", "Get the weather forecast for a city.", parameters)
}

fn answer(engine: &Engine, request: Request) -> (Message, Finish) {
    let mut reply = engine.submit(request).unwrap();
    let finish = reply.wait().unwrap();
    (reply.message(), finish)
}
