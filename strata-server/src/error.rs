//! Failed requests, in the error shape of the API that was called.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    OpenAi,
    Anthropic,
}

impl Dialect {
    pub fn of(uri: &Uri) -> Self {
        if uri.path().starts_with("/v1/messages") { Self::Anthropic } else { Self::OpenAi }
    }
}

#[derive(Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    message: String,
    /// What is logged in place of a message that may quote the request.
    cause: Option<Box<str>>,
    /// The field at fault.
    param: Option<Box<str>>,
    /// OpenAI's name for the error, if it is more exact than the status.
    code: Option<&'static str>,
    /// The lengths of the prompt and of the context that it does not fit.
    overflow: Option<(usize, usize)>,
}

/// An error as the log and the metrics know it, with none of the request's text.
#[derive(Clone)]
pub(crate) struct Failure {
    pub status: StatusCode,
    pub cause: String,
}

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    /// The message is logged, unless [`Self::logged_as`] gives something else.
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), cause: None, param: None, code: None, overflow: None }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn in_field(path: &str, problem: impl std::fmt::Display) -> Self {
        Self { param: Some(path.into()), ..Self::invalid(format!("`{path}`: {problem}")) }
    }

    pub fn logged_as(self, cause: impl Into<Box<str>>) -> Self {
        Self { cause: Some(cause.into()), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub fn is_overflow(&self) -> bool {
        self.overflow.is_some()
    }

    pub fn failure(&self) -> Failure {
        Failure { status: self.status, cause: self.cause.as_deref().unwrap_or(&self.message).into() }
    }

    pub fn body(&self, dialect: Dialect) -> Value {
        let (openai_type, openai_code, anthropic_type) = match self.status.as_u16() {
            401 => ("invalid_request_error", Some("invalid_api_key"), "authentication_error"),
            403 => ("permission_error", None, "permission_error"),
            404 => ("invalid_request_error", None, "not_found_error"),
            413 => ("invalid_request_error", None, "request_too_large"),
            429 => ("rate_limit_error", Some("rate_limit_exceeded"), "rate_limit_error"),
            500.. => ("server_error", Some("server_error"), "api_error"),
            _ => ("invalid_request_error", self.code, "invalid_request_error"),
        };
        // Agents recognise an overflow by these wordings, and compact their history in answer.
        let message = match (self.overflow, dialect) {
            (Some((prompt, context)), Dialect::OpenAi) => format!(
                "This model's maximum context length is {context} tokens. However, your messages resulted in \
                 {prompt} tokens. Shorten them, or start the server with a larger --max-context."
            ),
            (Some((prompt, context)), Dialect::Anthropic) => {
                format!("prompt is too long: {prompt} tokens > {} maximum", context.min(prompt - 1))
            }
            (None, _) => self.message.clone(),
        };
        match dialect {
            Dialect::OpenAi => {
                json!({"error": {"message": message, "type": openai_type, "param": self.param, "code": openai_code}})
            }
            Dialect::Anthropic => json!({"type": "error", "error": {"type": anthropic_type, "message": message}}),
        }
    }

    pub fn response(&self, dialect: Dialect) -> Response {
        let mut response = (self.status, Json(self.body(dialect))).into_response();
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from(1))),
            _ => None,
        };
        response.headers_mut().extend(advice);
        response.extensions_mut().insert(self.failure());
        response
    }
}

impl From<strata_runtime::Error> for ApiError {
    fn from(error: strata_runtime::Error) -> Self {
        use strata_runtime::Error;
        match error {
            Error::ContextOverflow { prompt, context } => {
                Self { overflow: Some((prompt, context)), ..Self::invalid(error).with_code("context_length_exceeded") }
            }
            Error::QueueFull { .. } => Self::new(StatusCode::TOO_MANY_REQUESTS, error),
            Error::Schema(_) => Self::invalid(error).logged_as("a schema cannot be enforced"),
            Error::Chat(_) => Self::invalid(error).logged_as("the chat template refused the conversation"),
            _ if error.is_bad_request() => Self::invalid(error).logged_as("a setting, tool or picture was refused"),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}
