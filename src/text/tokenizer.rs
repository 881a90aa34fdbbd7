//! A checkpoint's tokenizer, and the bytes that each token stands for.

use std::path::Path;

use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

use super::special::SpecialTokens;
use crate::checkpoint::{damaged, read_text};
use crate::{Error, Result};

/// The ids above this would make the table of bytes needlessly large.
const LARGEST_ID: u32 = 1 << 22;

/// Turns text into token ids and back.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Every token's bytes in a row, and where each token starts among them.
    bytes: Vec<u8>,
    starts: Vec<usize>,
    special: SpecialTokens,
}

impl Tokenizer {
    /// Loads `tokenizer.json`, or `vocab.json` and `merges.txt`, for a model with `vocab_size` rows.
    pub fn load(folder: &Path, vocab_size: usize) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let mut inner = match path.exists() {
            true => parse(&read_text(&path)?).map_err(|cause| damaged(&path, cause))?,
            false => from_vocab_and_merges(folder)?,
        };
        // Training scripts save these, and they would silently cut or pad prompts.
        inner.with_padding(None).with_truncation(None).map_err(|cause| damaged(&path, cause))?;
        let special = SpecialTokens::register(folder, &mut inner, vocab_size)?;

        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let count =
            added.keys().map(|id| id.min(&LARGEST_ID) + 1).fold(inner.get_vocab_size(false) as u32, u32::max);
        let is_byte_level = matches!(inner.get_decoder(), Some(DecoderWrapper::ByteLevel(_)));
        let (mut bytes, mut starts) = (Vec::new(), vec![0]);
        for id in 0..count {
            match inner.id_to_token(id) {
                None => {}
                Some(token) if !is_byte_level => bytes.extend(decode_in_context(&inner, id, &token)),
                Some(token) if added.contains_key(&id) => bytes.extend(token.bytes()),
                Some(token) => bytes.extend(token.chars().filter_map(byte_of)),
            }
            starts.push(bytes.len());
        }
        Ok(Self { inner, bytes, starts, special })
    }

    /// The ids of `text`, with nothing added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(cannot_encode)?.get_ids().to_vec())
    }

    /// The ids of a prompt, with the start token that some tokenizers ask for.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.inner.encode_fast(text, true).map_err(cannot_encode)?.get_ids().to_vec();
        if self.special.starts_prompts && ids.first().copied() != self.start_of_text() {
            ids.splice(..0, self.start_of_text());
        }
        Ok(ids)
    }

    /// The ids of `text`, each with its piece of it. The pieces join back to `text`.
    pub(crate) fn encode_with_pieces(&self, text: &str) -> Result<Vec<(u32, String)>> {
        let encoding = self.inner.encode(text, false).map_err(cannot_encode)?;
        let (mut tokens, mut start) = (Vec::new(), 0);
        for (&id, &(_, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            let is_last = tokens.len() + 1 == encoding.len();
            let end = if is_last { text.len() } else { text.ceil_char_boundary(end.max(start)) };
            tokens.push((id, text[start..end].to_owned()));
            start = end;
        }
        Ok(tokens)
    }

    /// The text of `ids`. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.bytes(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A token's bytes, which may be part of a character. An unknown id has none.
    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.starts.get(id as usize..id as usize + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// One more than the largest id.
    pub fn vocab_size(&self) -> usize {
        self.starts.len() - 1
    }

    /// The ids that end a text. There may be none.
    pub fn end_of_text(&self) -> &[u32] {
        &self.special.end_of_text
    }

    /// The id that stands before a text.
    pub fn start_of_text(&self) -> Option<u32> {
        self.special.start_of_text
    }
}

fn cannot_encode(cause: tokenizers::Error) -> Error {
    Error::Input(format!("the tokenizer cannot encode this text: {cause}"))
}

/// Naming the kind of model spares the parser a second copy of the vocabulary, which is most of
/// this program's start-up.
fn parse(json: &str) -> serde_json::Result<tokenizers::Tokenizer> {
    type Bpe =
        TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
    serde_json::from_str::<Bpe>(json).map(Into::into).or_else(|_| serde_json::from_str(json))
}

fn from_vocab_and_merges(folder: &Path) -> Result<tokenizers::Tokenizer> {
    let (vocab_path, merges_path) = (folder.join("vocab.json"), folder.join("merges.txt"));
    if !(vocab_path.exists() && merges_path.exists()) {
        let problem = "has no tokenizer.json, nor vocab.json and merges.txt; save the tokenizer there too";
        return Err(Error::file(folder, problem));
    }
    let vocab: tokenizers::models::bpe::Vocab =
        serde_json::from_str(&read_text(&vocab_path)?).map_err(|cause| damaged(&vocab_path, cause))?;
    let merges = read_text(&merges_path)?;
    // Only the header is a comment: real merges begin with `#` too.
    let lines = merges.lines().filter(|line| !line.starts_with("#version") && !line.trim().is_empty());
    let merge = |line: &str| match line.trim_ascii().split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err(damaged(&merges_path, format!("{line:?} is not a pair of tokens"))),
    };
    let model = BPE::builder().vocab_and_merges(vocab, lines.map(merge).collect::<Result<_>>()?).build();
    let mut tokenizer = tokenizers::Tokenizer::new(model.map_err(|cause| damaged(&merges_path, cause))?);
    let byte_level = ByteLevel::default().add_prefix_space(false);
    tokenizer.with_pre_tokenizer(Some(byte_level)).with_decoder(Some(byte_level));
    Ok(tokenizer)
}

/// GPT-2 writes printable bytes as themselves, and the others in order from U+0100.
fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        code => code.try_into().ok(),
    }
}

/// Other decoders treat a text's first token differently, so decode this one after itself.
fn decode_in_context(tokenizer: &tokenizers::Tokenizer, id: u32, token: &str) -> Vec<u8> {
    let single_byte = token.strip_prefix("<0x").and_then(|rest| hex::decode(rest.strip_suffix('>')?).ok());
    single_byte.unwrap_or_else(|| {
        let [once, twice] =
            [1, 2].map(|count| tokenizer.decode(&[id, id][..count], false).unwrap_or_default());
        twice.strip_prefix(&once).unwrap_or(&once).into()
    })
}
