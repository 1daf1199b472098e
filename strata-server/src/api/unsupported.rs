//! What other servers offer and this one does not, so that a request for it is refused and never ignored.
//!
//! The fields are those of OpenAI, Anthropic, vLLM, llama.cpp and Ollama that would change the answer. Each is still accepted
//! with the value that turns it off, as front ends send all their settings with every request.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;

use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;

/// Whether a field's value asks for nothing.
type IsOff = fn(&Field) -> bool;

const BLANK: IsOff = |field| field.is_blank() || number(field) == Some(0.0) || truth(field) == Some(false);
const ONE: IsOff = |field| number(field) == Some(1.0);
const AT_MOST_ZERO: IsOff = |field| number(field).is_some_and(|number| number <= 0.0);
const ABSENT: IsOff = |_| false;

const NO_SAMPLER: &str = "this sampler is not offered: use temperature, top_k, top_p, min_p and the penalties";
const NO_STATE: &str = "the server keeps no such state: send the whole conversation";
const NO_IMAGES: &str = "this is Ollama's spelling: send each picture as a part of a message's content";
const NO_HOSTED_TOOLS: &str = "the server runs no tools itself: offer a function that the client runs";

/// For every request that generates.
const FIELDS: &[(&[&str], IsOff, &str)] = &[
    (&["num_beams", "length_penalty"], ONE, "there is no beam search"),
    (&["use_beam_search"], BLANK, "there is no beam search"),
    (&["typical_p", "typical", "tfs_z", "tfs"], ONE, NO_SAMPLER),
    (&["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"], BLANK, NO_SAMPLER),
    (&["no_repeat_ngram_size", "smoothing_factor", "logits_processors", "watermarking"], BLANK, NO_SAMPLER),
    (&["top_n_sigma"], AT_MOST_ZERO, NO_SAMPLER),
    (&["adaptive_target"], |field| number(field).is_some_and(|target| target < 0.0), NO_SAMPLER),
    (&["min_keep"], |field| number(field).is_some_and(|count| count <= 1.0), NO_SAMPLER),
    (&["samplers"], BLANK, "the order of the samplers is fixed"),
    (&["allowed_token_ids", "bad_words"], BLANK, "use logit_bias to forbid tokens, or a schema, choice or regex"),
    (
        &[
            "grammar",
            "guided_grammar",
            "structural_tag",
            "structured_outputs.grammar",
            "structured_outputs.structural_tag",
        ],
        BLANK,
        "grammars are not taken: use a JSON schema, guided_choice or guided_regex",
    ),
    (
        &[
            "guided_whitespace_pattern",
            "structured_outputs.whitespace_pattern",
            "structured_outputs.disable_any_whitespace",
        ],
        BLANK,
        "the white space in JSON cannot be chosen",
    ),
    (&["structured_outputs.disable_additional_properties"], BLANK, "set additionalProperties in the schema instead"),
    (&["t_max_predict_ms", "n_indent"], AT_MOST_ZERO, "a reply ends only at a token limit or a stop: use those"),
    (
        &["repetition_detection", "output_config.task_budget"],
        BLANK,
        "a reply ends only at a token limit or a stop: use those",
    ),
    (&["reasoning_budget_message"], BLANK, "thinking that reaches its budget is closed without a message"),
    (&["reasoning.mode"], |field| field.text() == "standard", "the model has one mode of reasoning"),
    (&["skip_special_tokens"], |field| truth(field) == Some(true), "control tokens are always left out of the text"),
    (&["truncate_prompt_tokens"], ABSENT, "a prompt is not cut by tokens: use `truncation`, or send less"),
    (&["logprob_token_ids", "post_sampling_probs"], BLANK, "only logprobs and top_logprobs are offered"),
    (&["return_tokens_as_token_ids", "response_fields"], BLANK, "the response has one form"),
    (&["lora", "vllm_xargs", "kv_transfer_params", "prompt_embeds"], BLANK, "the server has no such extension"),
    (&["chat_template"], BLANK, "the model's own template is always used: send a raw prompt to /v1/completions"),
    (&["mm_processor_kwargs", "media_io_kwargs"], BLANK, "pictures are sized by the server's --max-picture-pixels"),
    (&["documents"], BLANK, "put the documents in a message"),
    (&["format"], BLANK, "this is Ollama's spelling: use response_format"),
    (
        &[
            "options.temperature",
            "options.top_k",
            "options.top_p",
            "options.seed",
            "options.stop",
            "options.num_predict",
        ],
        ABSENT,
        "this is Ollama's spelling: put the setting at the top of the request",
    ),
    (&["images"], BLANK, NO_IMAGES),
    (&["audio"], BLANK, "the model writes only text"),
    (
        &["modalities"],
        |field| field.one_or_many().iter().all(|kind| kind.text() == "text"),
        "the model writes only text",
    ),
    (&["moderation"], BLANK, "the server moderates nothing"),
    (&["web_search_options"], ABSENT, NO_HOSTED_TOOLS),
    (&["mcp_servers", "container"], BLANK, NO_HOSTED_TOOLS),
    (&["conversation", "thread", "resumption", "prompt.id"], BLANK, NO_STATE),
    (&["background"], BLANK, "a response is made while its client waits: stream it instead"),
    (&["compaction"], BLANK, "the server does not summarise: use `truncation`, or shorten the conversation"),
    (
        &["context_management"],
        |field| field.is_blank() || field.value.is_object(),
        "the server does not summarise: use `truncation`, or shorten the conversation",
    ),
];

/// For those whose input is a conversation.
const CHAT_FIELDS: &[(&[&str], IsOff, &str)] = &[
    (&["echo", "suffix"], BLANK, "this applies only to /v1/completions"),
    (&["prompt_logprobs"], ABSENT, "this applies only to /v1/completions"),
    (&["add_special_tokens"], BLANK, "the template decides which special tokens a conversation has"),
    (
        &["reasoning_format"],
        |field| matches!(field.text(), "" | "auto" | "deepseek" | "parsed" | "hidden"),
        "thinking is always sent apart from the answer",
    ),
];

pub(super) fn refuse_fields(body: &Field, is_chat: bool) -> Result<()> {
    for &(names, is_off, reason) in FIELDS.iter().chain(if is_chat { CHAT_FIELDS } else { &[] }) {
        if let Some(field) = names.iter().map(|name| body.at(name)).find(|field| field.is_present() && !is_off(field)) {
            return Err(field.error(reason));
        }
    }
    let messages = body.at("messages").one_or_many();
    if let Some(images) = messages.iter().map(|message| message.at("images")).find(|images| !images.is_blank()) {
        return Err(images.error(NO_IMAGES));
    }
    // The best `n` of `n` replies are all of them.
    let best_of = body.at("best_of");
    match number(&best_of) == number(&body.at("n")) && number(&best_of).is_some() {
        true => Ok(()),
        false => best_of.refuse(1, "there is no beam search"),
    }
}

/// For the protocols that cannot continue a stored response.
pub(super) fn refuse_stored(body: &Field) -> Result<()> {
    body.at("previous_response_id").refuse("", "this applies only to /v1/responses")
}

fn number(field: &Field) -> Option<f64> {
    field.optional().ok()?
}

fn truth(field: &Field) -> Option<bool> {
    field.optional().ok()?
}

/// By the first word of a path, after `/v1`.
const ROUTES: [(&[&str], &str); 7] = [
    (&["embeddings", "embedding", "embed", "pooling"], "computes no embeddings: use another server for those"),
    (&["rerank", "reranking", "score", "classify", "moderations"], "does not rank or classify texts"),
    (&["audio", "images", "videos", "realtime", "tts"], "makes no audio or pictures, and hears none"),
    (&["api"], "does not speak Ollama's API: choose the client's OpenAI-compatible provider, with the base URL /v1"),
    (&["completion", "infill"], "does not speak llama.cpp's own API: use /v1/completions"),
    (
        &["files", "uploads", "batches", "vector_stores", "assistants", "threads", "conversations", "fine_tuning"],
        "keeps no files, batches or conversations: send each request with all that it needs",
    ),
    (&["slots", "lora-adapters"], "has no slots or adapters to manage: /metrics shows its load"),
];

pub(super) async fn route(request: Request) -> Response {
    let path = request.uri().path();
    let word = path.strip_prefix("/v1/").unwrap_or(path).split('/').find(|word| !word.is_empty()).unwrap_or_default();
    let reason = ROUTES.iter().find(|(words, _)| words.contains(&word)).map_or(
        "has no such route: it generates at /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages",
        |(_, reason)| reason,
    );
    let error = ApiError::new(StatusCode::NOT_FOUND, format!("{path} is not offered, as this server {reason}"));
    error.logged_as("the route is not offered").response(Dialect::of(request.uri()))
}
