//! Writing to the user: results, notes, progress bars and questions. Bars and colours appear only on a terminal.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use console::style;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::registry::LookupSpan;

/// Like `println!`, but a closed stdout is an error to return and not a panic.
macro_rules! out {
    ($($text:tt)*) => {
        std::io::Write::write_all(&mut std::io::stdout(), (format!($($text)*) + "\n").as_bytes())
    };
}

/// Like `eprintln!`, but goes on if stderr is closed, and says nothing if notes are not wanted.
macro_rules! note {
    ($($text:tt)*) => {{
        $crate::terminal::aside(format_args!("{}\n", format_args!($($text)*)));
    }};
}

pub(crate) use {note, out};

/// What is written to stderr. Each level includes those before it.
#[derive(Clone, Copy)]
pub enum Verbosity {
    Errors,
    Warnings,
    /// Also progress, reasoning and speed.
    Notes,
}

static VERBOSITY: AtomicU8 = AtomicU8::new(Verbosity::Notes as u8);

pub fn set_verbosity(verbosity: Verbosity) {
    VERBOSITY.store(verbosity as u8, Ordering::Relaxed);
}

fn shows(verbosity: Verbosity) -> bool {
    verbosity as u8 <= VERBOSITY.load(Ordering::Relaxed)
}

/// Writes a note, or a part of one.
pub fn aside(text: impl Display) {
    if shows(Verbosity::Notes) {
        let _ = io::stderr().write_all(text.to_string().as_bytes());
    }
}

/// Faint text, for stderr.
pub fn dim(text: impl Display) -> impl Display {
    style(text).for_stderr().dim()
}

pub fn report(error: &anyhow::Error) {
    let _ = writeln!(io::stderr(), "{} {}", style("error:").for_stderr().red().bold(), printable(&describe(error)));
}

/// An error with its causes, and any cure.
pub fn describe(error: &anyhow::Error) -> String {
    let cure = crate::cure::cure(error).map(|cure| format!("; {cure}")).unwrap_or_default();
    format!("{error:#}{cure}")
}

/// Drops control characters, so that text from a model or a file cannot command the terminal.
pub fn printable(text: &str) -> String {
    text.chars().filter(|c| !c.is_control() || "\n\t".contains(*c)).collect()
}

/// Asks a question that needs a yes. With nobody to ask, the answer is no.
pub fn confirm(question: &str) -> Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(false);
    }
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}

fn bar(message: &str, length: u64, figures: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar:.cyan/dim}} {figures}"));
    let style = style.expect("the template is valid").progress_chars("━╸─");
    let target = if shows(Verbosity::Notes) { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
    ProgressBar::with_draw_target(Some(length), target)
        .with_style(style)
        .with_message(message.to_owned())
        .with_finish(ProgressFinish::AndClear)
}

pub fn bytes_bar(message: &str, bytes: u64) -> ProgressBar {
    bar(message, bytes, "{decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}")
}

/// Shows a bar while `work` runs, which is to report the bytes done and the bytes in all.
pub fn with_bytes_bar<T>(message: &str, work: impl FnOnce(&(dyn Fn(u64, u64) + Sync)) -> T) -> T {
    let bar = bytes_bar(message, 0);
    work(&|done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })
}

pub fn tokens_bar(message: &str, tokens: usize) -> ProgressBar {
    bar(message, tokens as u64, "{human_pos}/{human_len} tokens {eta}")
}

/// Shows what the libraries log.
pub fn start_logging(verbose: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    let logger = tracing_subscriber::fmt().with_max_level(level).log_internal_errors(false);
    logger.with_writer(io::stderr).event_format(Plain).init();
}

/// A log line with no time or module: just the message, marked if it is a warning or an error.
struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Plain {
    fn format_event(&self, context: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => write!(writer, "{} ", style("error:").for_stderr().red().bold())?,
            Level::WARN if shows(Verbosity::Warnings) => {
                write!(writer, "{} ", style("warning:").for_stderr().yellow().bold())?
            }
            _ if shows(Verbosity::Notes) => {}
            _ => return Ok(()),
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
