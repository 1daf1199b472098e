//! Works out what a request's reply may say, and compiles its grammars, on the caller's thread.

use strata_model::grammar::{self, CallFormat, Callable, GrammarError};
use strata_model::{Message, Prompt, Role, Tool};

use super::prepare::Frontend;
use crate::constraint::{Calls, Compiler, Grammar, Rules};
use crate::error::invalid;
use crate::{Input, Request, Result, ToolChoice};

/// What follows a filled gap in the training data of code models, if it is not the end of the text.
const INFILL_ENDS: [&str; 5] = ["<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<fim_pad>", "<file_sep>"];

impl Frontend {
    pub(super) fn rules(&self, request: &Request, prompt: &Prompt) -> Result<Rules> {
        let marker = |text| self.tokenizer.added_token(text);
        let calls = self.calls(request)?;
        let are_forced = calls.as_ref().is_some_and(|calls| calls.are_forced);
        let format = if are_forced { None } else { self.format(request)? };

        let mut stop_tokens = request.stop_tokens.clone();
        // Nothing can follow an answer that a grammar has ended.
        if !request.ignore_eos || format.is_some() || calls.as_ref().is_some_and(|calls| are_forced || calls.is_single)
        {
            stop_tokens.extend(self.tokenizer.stop_ids());
            if let Input::Infill { .. } = request.input {
                stop_tokens.extend(INFILL_ENDS.into_iter().filter_map(marker).chain(self.infill_markers()?));
            }
        }
        Ok(Rules {
            tokenizer: self.tokenizer.clone(),
            vocabulary: self.vocabulary,
            think: marker("<think>").zip(marker("</think>")).filter(|_| matches!(request.input, Input::Chat(_))),
            starts_thinking: prompt.thinking,
            thinking_budget: request.thinking_budget.unwrap_or(usize::MAX),
            min_tokens: request.min_tokens,
            stop_tokens,
            format,
            calls,
        })
    }

    fn calls(&self, request: &Request) -> Result<Option<Calls>> {
        let are_forced = matches!(request.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let each = |tool| Callable { tool, strict: are_forced || request.strict_tools.contains(&tool.name) };
        let tools: Vec<Callable> = callable(request).map(each).collect();
        if tools.is_empty() {
            let absent = "tool_choice asks for a tool that is not among the request's tools";
            return if are_forced { Err(invalid(absent)) } else { Ok(None) };
        }
        let template = self.template()?;
        let format = self.call_format.get_or_init(|| CallFormat::of(template, &self.tokenizer)).clone()?;
        Ok(Some(Calls {
            format,
            grammar: self.compiler()?.compile(|| format.grammar(&tools))?,
            are_forced,
            is_single: !request.parallel_tool_calls || matches!(request.tool_choice, ToolChoice::Named(_)),
            are_strict: tools.iter().any(|tool| tool.strict),
        }))
    }

    /// The answer's grammar, and the tokens of any start of the answer that the chat ends with.
    fn format(&self, request: &Request) -> Result<Option<(Grammar, Vec<u32>)>> {
        let write: &(dyn Fn() -> Result<String, GrammarError> + Sync) =
            match (&request.json_schema, &request.choices[..], &request.regex) {
                (None, [], None) => return Ok(None),
                (Some(schema), [], None) => &move || grammar::json(schema),
                (None, choices, None) => &move || grammar::choice(choices),
                (None, [], Some(pattern)) => &move || grammar::regex(pattern),
                _ => {
                    return Err(invalid("an answer is held to only one of a schema, choices and a regular expression"));
                }
            };
        let mut grammar = self.compiler()?.compile(write)?;
        let last = if let Input::Chat(chat) = &request.input { chat.messages.last() } else { None };
        let begun = last.filter(|last| last.role == Role::Assistant && last.calls.is_empty()).map(Message::text);
        let begun = grammar.start(begun.unwrap_or_default().trim_start().as_bytes())?.ok_or_else(|| {
            invalid("the chat ends with the start of an answer, and no answer of the required format starts so")
        })?;
        Ok(Some((grammar, begun)))
    }

    fn compiler(&self) -> Result<&Compiler> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.tokenizer, self.vocabulary));
        compiler.as_ref().map_err(|error| invalid(error.to_string()))
    }
}

/// The tools that the reply may call.
pub(super) fn callable(request: &Request) -> impl Iterator<Item = &Tool> {
    let offered = if let Input::Chat(chat) = &request.input { &chat.tools[..] } else { &[] };
    offered.iter().filter(|tool| match &request.tool_choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => tool.name == *name,
        ToolChoice::Auto | ToolChoice::Required => true,
    })
}
