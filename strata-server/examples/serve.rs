//! Serves a model from a program of your own: `cargo run -p strata-server --example serve -- MODEL`.

use strata_model::Model;
use strata_runtime::{Engine, EngineOptions};
use strata_server::{Server, ServerOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::open(std::env::args().nth(1).ok_or("give the path of a model")?)?;
    let load = {
        let model = model.clone();
        move || Ok(Engine::load(&model, &EngineOptions::default(), &|_, _| ())?)
    };
    let server = Server::start(ServerOptions { port: 0, ..ServerOptions::default() }, &model, load)?;
    let body = r#"{"messages": [{"role": "user", "content": "Hello!"}]}"#;
    println!("curl http://{}/v1/chat/completions -d '{body}'", server.address());
    Ok(server.run()?)
}
