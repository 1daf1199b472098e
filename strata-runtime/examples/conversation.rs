//! Holds a short conversation with a model, and shows what the prefix cache and the drafts saved.
//!
//!     cargo run -p strata-runtime --example conversation -- tests/fixtures/mini-next/mini-next-q8_0.gguf

use std::error::Error;
use std::io::{Write, stdout};

use strata_model::{Chat, Delta, Message, Model, Role};
use strata_runtime::{Engine, EngineOptions, Event, Request, Usage};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("give a model's path")?;
    let engine = Engine::load(&Model::open(path)?, &EngineOptions::default(), &|_, _| {})?;
    println!("{}", engine.info());

    let mut chat = Chat { thinking: Some(false), ..Chat::default() };
    for question in ["What is the capital of France?", "And of Spain?"] {
        println!("\n> {question}");
        chat.messages.push(Message::new(Role::User, question));
        let mut reply = engine.submit(Request { max_tokens: Some(200), ..Request::new(chat.clone()) })?;
        for event in &mut reply {
            match event? {
                Event::Delta(Delta::Text(text)) => {
                    print!("{text}");
                    stdout().flush()?;
                }
                Event::Finished(finish) => {
                    let Usage { prompt_tokens, cached_tokens, drafts_offered, drafts_accepted, .. } = finish.usage;
                    println!(
                        "\n({cached_tokens} of {prompt_tokens} cached, {drafts_accepted} of {drafts_offered} drafts)"
                    );
                }
                _ => {}
            }
        }
        chat.messages.push(reply.message());
    }
    Ok(())
}
