//! Token bytes to text, as they arrive.

/// Joins the bytes of consecutive tokens into whole characters.
#[derive(Clone, Debug, Default)]
pub struct Detokenizer {
    partial: Vec<u8>,
}

impl Detokenizer {
    /// The text that `bytes` complete. Bytes that can never be UTF-8 become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.partial.extend_from_slice(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.partial.len() - if may_continue { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.partial[..ready]).into_owned();
        self.partial.drain(..ready);
        text
    }

    /// U+FFFD if the stream ended inside a character, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned()
    }
}
