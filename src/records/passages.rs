//! One long text, a passage at a time, cut where no token can straddle the cut.

use std::io::Read;

use super::Input;
use super::text::to_text;
use crate::{Error, LONGEST_PROMPT, Result};

const PASSAGE_BYTES: u64 = 32 << 10;

impl Input {
    /// The whole file as one text, less the line end that closes its last line of text.
    pub fn passages(&self) -> Result<impl Iterator<Item = Result<String>>> {
        let mut text = self.text().map_err(Error::io(self.name()))?;
        let (mut unread, mut line) = (Vec::new(), 1);
        let mut next = move || loop {
            let count =
                (&mut text).take(PASSAGE_BYTES).read_to_end(&mut unread).map_err(Error::io(self.name()))?;
            if count == 0 && !unread.ends_with(b"\n\n") {
                unread.pop_if(|last| *last == b'\n');
            }
            if let Some(end) = if count == 0 { Some(unread.len()) } else { cut(&unread) } {
                let passage = to_text(unread.drain(..end).collect(), line, self.name())?;
                line += passage.matches('\n').count() as u64;
                return Ok((end > 0).then_some(passage));
            }
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}

/// The last place between a word and a space; or between a word and a line end; or, in a very
/// long run with neither, between two characters.
fn cut(bytes: &[u8]) -> Option<usize> {
    let before = |gap: u8| {
        bytes.windows(2).rposition(|pair| !pair[0].is_ascii_whitespace() && pair[1] == gap).map(|at| at + 1)
    };
    let any_character =
        || (bytes.len() - 4..bytes.len()).rfind(|&at| bytes[at] & 0xc0 != 0x80).or(Some(bytes.len()));
    before(b' ').or_else(|| before(b'\n')).or_else(|| (bytes.len() > LONGEST_PROMPT).then(any_character)?)
}
