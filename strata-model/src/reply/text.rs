//! Passes streamed text on, holding back only what may yet turn out to be a stop string or padding before markup.

#[derive(Default)]
pub(super) struct TextFilter {
    stops: Vec<String>,
    pub heeds_stops: bool,
    holds_trailing_space: bool,
    skips_space: bool,
    /// White space that is no part of a stop string. It is apart so that a long run of it is not searched again.
    space: String,
    /// The end of the text, which may be the start of a stop string.
    held: String,
    /// For each byte of that, whether it is passed on.
    is_seen: Vec<bool>,
    stopped_at: Option<usize>,
}

impl TextFilter {
    pub(super) fn new(mut stops: Vec<String>, holds_trailing_space: bool) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, heeds_stops: true, holds_trailing_space, ..Self::default() }
    }

    /// Drops white space until the next other character.
    pub(super) fn skip_leading_space(&mut self) {
        self.skips_space = true;
    }

    pub(super) fn push(&mut self, text: &str) -> String {
        let text = if self.skips_space { text.trim_start() } else { text };
        self.skips_space &= text.is_empty();
        self.add(text, true)
    }

    /// Whether a stop string has `text` in it.
    pub(super) fn awaits(&self, text: &str) -> bool {
        self.stops.iter().any(|stop| stop.contains(text))
    }

    /// Takes the spelling of a control token, which may be part of a stop string but is never passed on.
    pub(super) fn push_unseen(&mut self, text: &str) -> String {
        self.add(text, false)
    }

    fn add(&mut self, text: &str, is_seen: bool) -> String {
        if text.is_empty() || self.stopped_at.is_some() {
            return String::new();
        }
        let old = self.held.len();
        self.held.push_str(text);
        self.is_seen.resize(self.held.len(), is_seen);

        // The match that ends first wins, as it would if the text came one character at a time.
        let find = |(index, stop): (usize, &String)| {
            let from = self.held.ceil_char_boundary((old + 1).saturating_sub(stop.len()));
            self.held[from..].find(stop).map(|start| (from + start + stop.len(), from + start, index))
        };
        let found = self.stops.iter().enumerate().filter(|_| self.heeds_stops).filter_map(find).min();
        if let Some((_end, start, index)) = found {
            self.stopped_at = Some(index);
            self.held.truncate(start);
            return self.finish();
        }
        let opens_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let ready = self.held.char_indices().map(|(at, _)| at).find(opens_stop).unwrap_or(self.held.len());
        let ready = self.release(ready);
        let (text, space) =
            ready.split_at(if self.holds_trailing_space { ready.trim_end().len() } else { ready.len() });
        let passed = if text.is_empty() { String::new() } else { std::mem::take(&mut self.space) + text };
        self.space.push_str(space);
        passed
    }

    /// Releases what is held.
    pub(super) fn finish(&mut self) -> String {
        std::mem::take(&mut self.space) + &self.release(self.held.len())
    }

    /// Takes out the first `bytes` that are held, and gives those that are to be seen.
    fn release(&mut self, bytes: usize) -> String {
        let seen =
            self.held[..bytes].char_indices().filter(|&(at, _)| self.is_seen[at]).map(|(_, next)| next).collect();
        self.held.drain(..bytes);
        self.is_seen.drain(..bytes);
        seen
    }

    pub(super) fn stopped_at(&self) -> Option<&str> {
        self.stopped_at.map(|index| self.stops[index].as_str())
    }
}
