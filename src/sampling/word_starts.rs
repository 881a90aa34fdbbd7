//! The sets of tokens that begin a word, as in Pimentel and Meister (2024).

use crate::simd::{LANES, Lanes};

/// For each way to begin a word, 1 for the tokens that do so and 0 for the others.
pub struct WordStarts {
    first_bytes: Vec<Option<u8>>,
    /// A space or end-of-text: the paper's set.
    space: Vec<Lanes>,
    /// Those and line ends and tabs, for a word that one of these comes before.
    white_space: Vec<Lanes>,
    /// No space, for a text's first word.
    no_space: Vec<Lanes>,
}

impl WordStarts {
    /// `first_bytes` has the first byte of each of the model's tokens.
    pub fn new(first_bytes: impl Iterator<Item = Option<u8>>, end_of_text: &[u32]) -> Self {
        let mut first_bytes: Vec<_> = first_bytes.collect();
        let set = |bytes: &[Option<u8>], belongs: fn(u8) -> bool| {
            let lanes = |bytes: &[Option<u8>]| {
                std::array::from_fn(|lane| f32::from(bytes.get(lane).copied().flatten().is_some_and(belongs)))
            };
            bytes.chunks(LANES).map(lanes).collect()
        };
        let no_space = set(&first_bytes, |byte| byte != b' ');
        end_of_text.iter().for_each(|&id| first_bytes[id as usize] = Some(b' '));
        Self {
            space: set(&first_bytes, |byte| byte == b' '),
            white_space: set(&first_bytes, |byte| byte.is_ascii_whitespace()),
            no_space,
            first_bytes,
        }
    }

    /// Some token that begins a word with a space.
    pub fn example(&self) -> u32 {
        self.first_bytes.iter().position(|&byte| byte == Some(b' ')).unwrap_or(0) as u32
    }

    /// The tokens that begin a word in the way that `token` does.
    pub(super) fn like(&self, token: u32) -> &[Lanes] {
        match self.first_bytes[token as usize] {
            Some(b' ') => &self.space,
            Some(byte) if byte.is_ascii_whitespace() => &self.white_space,
            _ => &self.no_space,
        }
    }
}
