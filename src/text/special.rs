//! What a checkpoint's side files say about added tokens and the ends of a text.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tokenizers::{AddedToken, PreTokenizerWrapper, Tokenizer};

use crate::Result;
use crate::checkpoint::{damaged, read_json};

const DEFAULT_TOKEN: &str = "<|endoftext|>";

pub struct SpecialTokens {
    pub end_of_text: Vec<u32>,
    pub start_of_text: Option<u32>,
    /// Whether every prompt begins with `start_of_text`.
    pub starts_prompts: bool,
}

impl SpecialTokens {
    /// Applies the side files to `tokenizer` as transformers does, and finds the special ids.
    pub fn register(folder: &Path, tokenizer: &mut Tokenizer, vocab_size: usize) -> Result<Self> {
        let read = |name: &str| read_json(&folder.join(name)).map(Value::Object);
        let (options, names) = (read("tokenizer_config.json")?, read("special_tokens_map.json")?);
        let name = |role: &str| {
            [&options, &names].into_iter().find_map(|file| content(&file[role])).unwrap_or(DEFAULT_TOKEN)
        };

        let mut added = BTreeMap::new();
        for (token, id) in read("added_tokens.json")?.as_object().into_iter().flatten() {
            added.insert(id.as_u64(), AddedToken::from(token, false));
        }
        for (id, token) in options["added_tokens_decoder"].as_object().into_iter().flatten() {
            added.extend(serde_json::from_value(token.clone()).map(|token| (id.parse().ok(), token)));
        }
        let mut added: Vec<_> = added.into_values().collect();
        for name in ["bos_token", "eos_token"].map(name) {
            added.extend(tokenizer.token_to_id(name).map(|_| AddedToken::from(name, true)));
        }
        added.retain(|token| !tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content));
        if !added.is_empty() {
            tokenizer.add_tokens(added).map_err(|cause| damaged(folder, cause))?;
        }
        if let (Some(space), Some(PreTokenizerWrapper::ByteLevel(bytes))) =
            (options["add_prefix_space"].as_bool(), tokenizer.get_pre_tokenizer())
        {
            let bytes = bytes.add_prefix_space(space);
            tokenizer.with_pre_tokenizer(Some(bytes));
        }

        // Fine-tunes often keep GPT-2's 50256 in a file although their vocabulary is smaller.
        let configs = [read("generation_config.json")?, read("config.json")?];
        let ids = |role: &str| {
            let configured = configs.iter().map(|file| numbers(&file[format!("{role}_id")]));
            let sources = configured.chain([Vec::from_iter(tokenizer.token_to_id(name(role)))]);
            let usable = |ids: Vec<u32>| ids.into_iter().filter(|&id| (id as usize) < vocab_size).collect();
            sources.map(usable).find(|ids: &Vec<u32>| !ids.is_empty()).unwrap_or_default()
        };
        let end_of_text = ids("eos_token");
        let start_of_text = ids("bos_token").first().or(end_of_text.first()).copied();
        Ok(Self { end_of_text, start_of_text, starts_prompts: options["add_bos_token"] == true })
    }
}

/// A token is saved as its text, or as an object that holds it.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// An id is saved as a number, a list of numbers or null.
fn numbers(value: &Value) -> Vec<u32> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
