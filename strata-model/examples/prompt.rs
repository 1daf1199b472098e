//! Times turning a long chat into token ids: `cargo run -p strata-model --example prompt -- MODEL TEXT_FILE`.
//!
//! The file is cut into turns of 40 lines. Only the model's tokenizer and template are read.

use std::path::PathBuf;
use std::time::Instant;

use strata_model::gguf::Gguf;
use strata_model::{Chat, ChatTemplate, Message, Role, Tokenizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [model, text] = &arguments[..] else { return Err("usage: prompt MODEL TEXT_FILE".into()) };

    let began = Instant::now();
    let (tokenizer, template) = if model.is_dir() {
        (Tokenizer::from_folder(model)?, ChatTemplate::from_folder(model)?)
    } else {
        let metadata = Gguf::open(model)?.metadata;
        (Tokenizer::from_gguf(&metadata)?, ChatTemplate::from_gguf(&metadata)?)
    };
    let template = template.ok_or("this model has no chat template")?;
    println!("vocabulary of {} loaded in {:.1?}", tokenizer.len(), began.elapsed());

    let text = std::fs::read_to_string(text)?;
    let lines: Vec<_> = text.lines().collect();
    let turns = lines.chunks(40).zip([Role::User, Role::Assistant].into_iter().cycle());
    let messages = turns.map(|(lines, role)| Message::new(role, lines.join("\n"))).collect();
    let mut chat = Chat { messages, ..Chat::default() };
    for (round, question) in [("cold", "What is this about?"), ("follow-up", "Say more.")] {
        chat.messages.push(Message::new(Role::User, question));
        let began = Instant::now();
        let prompt = template.prompt(&tokenizer, &chat)?;
        let time = began.elapsed();
        assert!(tokenizer.decode(&prompt.tokens).contains(question));
        println!("{round}: {} tokens in {} turns, {time:.1?}", prompt.tokens.len(), chat.messages.len());
    }
    Ok(())
}
