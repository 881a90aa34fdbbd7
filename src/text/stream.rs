//! Releases generated text as early as is safe: whole characters, and never part of a stop string.

use std::sync::Arc;

/// Stop strings, sorted, with none that begins with another. One binary search then tells
/// whether a text begins with a stop string or is the beginning of one.
#[derive(Clone, Default)]
pub struct Stops(Arc<[String]>);

enum Match {
    No,
    SoFar,
    Whole,
}

impl Stops {
    pub fn new(stops: &[String]) -> Self {
        let mut stops = stops.to_vec();
        stops.sort();
        stops.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
        Self(stops.into())
    }

    fn at_start_of(&self, text: &str) -> Match {
        let (before, after) = self.0.split_at(self.0.partition_point(|stop| stop.as_str() <= text));
        match (before.last(), after.first()) {
            (Some(stop), _) if text.starts_with(stop) => Match::Whole,
            (_, Some(stop)) if stop.starts_with(text) => Match::SoFar,
            _ => Match::No,
        }
    }
}

#[derive(Clone)]
pub struct TextStream {
    stops: Stops,
    /// The start of a character whose other bytes have not come.
    partial: Vec<u8>,
    /// Text that may yet become a stop string.
    held: String,
    stopped: bool,
}

impl TextStream {
    pub fn new(stops: Stops) -> Self {
        Self { stops, partial: Vec::new(), held: String::new(), stopped: false }
    }

    /// Whether a stop string has matched.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Adds a token's bytes and returns the text that is now certain. After the `last` token,
    /// nothing is held back.
    pub fn push(&mut self, bytes: &[u8], last: bool) -> String {
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = !last && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if may_complete { tail.len() } else { 0 };
        self.held.push_str(&String::from_utf8_lossy(self.partial.drain(..whole).as_slice()));

        let mut certain = self.held.len();
        for (start, _) in self.held.char_indices() {
            match self.stops.at_start_of(&self.held[start..]) {
                Match::Whole => {
                    (certain, self.stopped) = (start, true);
                    break;
                }
                Match::SoFar if !last => certain = certain.min(start),
                _ => {}
            }
        }
        self.held.drain(..certain).collect()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn stream(stops: &[&str], tokens: &[&[u8]]) -> Vec<String> {
        let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
        let mut stream = TextStream::new(Stops::new(&stops));
        let pieces = tokens.iter().enumerate();
        pieces
            .map_while(|(index, token)| {
                (!stream.stopped()).then(|| stream.push(token, index + 1 == tokens.len()))
            })
            .collect()
    }

    #[test]
    fn a_stop_string_cuts_inside_a_token() {
        assert_eq!(stream(&["get"], &[b" together", b" we"]), [" to"]);
    }

    #[test]
    fn a_possible_stop_string_is_held_until_it_is_settled() {
        assert_eq!(stream(&["er ba"], &[b" river", b" bank"]), [" riv", ""]);
        assert_eq!(stream(&["er ba"], &[b" river", b" bed"]), [" riv", "er bed"]);
        assert_eq!(stream(&["er ba"], &[b" river", b""]), [" riv", "er"]);
    }

    #[test]
    fn pieces_join_to_the_lossy_decoding_cut_before_the_first_stop() {
        let random = &mut StdRng::seed_from_u64(2);
        let alphabet = ["ab ".as_bytes(), "🦀é\u{fffd}".as_bytes()].concat();
        for _ in 0..20_000 {
            let mut word = |letters: &[u8], most| -> Vec<u8> {
                (0..random.random_range(1..=most))
                    .map(|_| letters[random.random_range(0..letters.len())])
                    .collect()
            };
            let stops: Vec<_> = (0..3).map(|_| String::from_utf8(word(b"ab ", 4)).unwrap()).collect();
            let tokens: Vec<_> = (0..6).map(|_| word(&alphabet, 3)).collect();
            let text_of = |count: usize| String::from_utf8_lossy(&tokens[..count].concat()).into_owned();
            let cut = |text: String| {
                Some(text[..stops.iter().filter_map(|stop| text.find(stop)).min()?].to_owned())
            };
            let expected = (1..=6).find_map(|count| cut(text_of(count))).unwrap_or(text_of(6));
            let stops: Vec<_> = stops.iter().map(String::as_str).collect();
            assert_eq!(
                stream(&stops, &tokens.iter().map(Vec::as_slice).collect::<Vec<_>>()).concat(),
                expected
            );
        }
    }
}
