//! Passes streamed text on, holding back only what may yet turn out to be a stop string or padding before markup.

pub(super) struct TextFilter {
    stops: Vec<String>,
    holds_trailing_space: bool,
    skips_space: bool,
    held: String,
    stopped_at: Option<usize>,
}

impl TextFilter {
    pub(super) fn new(mut stops: Vec<String>, holds_trailing_space: bool) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, holds_trailing_space, skips_space: false, held: String::new(), stopped_at: None }
    }

    /// Drops white space until the next other character.
    pub(super) fn skip_leading_space(&mut self) {
        self.skips_space = true;
    }

    pub(super) fn push(&mut self, text: &str) -> String {
        let text = if self.skips_space { text.trim_start() } else { text };
        if text.is_empty() || self.stopped_at.is_some() {
            return String::new();
        }
        self.skips_space = false;
        self.held.push_str(text);

        // The match that ends first wins, as it would if the text came one character at a time.
        let find =
            |(index, stop): (usize, &String)| self.held.find(stop).map(|start| (start + stop.len(), start, index));
        if let Some((_end, start, index)) = self.stops.iter().enumerate().filter_map(find).min() {
            self.stopped_at = Some(index);
            self.held.truncate(start);
            return self.finish();
        }
        let opens_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let mut ready = self.held.char_indices().map(|(at, _)| at).find(opens_stop).unwrap_or(self.held.len());
        if self.holds_trailing_space {
            ready = self.held[..ready].trim_end().len();
        }
        self.held.drain(..ready).collect()
    }

    /// Releases what is held.
    pub(super) fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    pub(super) fn stopped_at(&self) -> Option<&str> {
        self.stopped_at.map(|index| self.stops[index].as_str())
    }
}
