//! Keeps the text within a list of choices, a regular expression or a JSON schema, by llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::Settings;
use crate::{Error, Result};

/// The vocabulary as a trie, built once for a model.
pub struct ConstraintCompiler(ParserFactory);

impl ConstraintCompiler {
    /// `tokens` has the bytes of each of the model's rows.
    pub fn new(mut tokens: Vec<Vec<u8>>, end_of_text: &[u32]) -> Result<Self> {
        // The marker is not UTF-8, so no constraint can want a real token that begins with it.
        tokens
            .iter_mut()
            .filter(|bytes| bytes.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER))
            .for_each(Vec::clear);
        // llguidance needs an ending even if the model has none, so add one that has no logit.
        let endings = [end_of_text, &[tokens.len() as u32]].concat();
        tokens.push(Vec::new());
        for &id in &endings {
            tokens[id as usize] =
                [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<end {id}>").as_bytes()].concat();
        }
        let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, endings[0]), &tokens)
            .with_eos_tokens(&endings);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(failed)?;
        factory.quiet();
        Ok(Self(factory))
    }

    /// The constraint that a grammar from [`Constraint::grammar`] describes, after the text `healed`.
    pub fn compile(&self, (name, grammar): (&'static str, String), healed: &str) -> Result<Constraint> {
        let start = if healed.is_empty() { String::new() } else { json!(healed).to_string() };
        let parser = self
            .0
            .create_parser(TopLevelGrammar::from_lark(format!("start: {start} text\ntext: {grammar}\n")));
        let parser =
            parser.map_err(|cause| Error::setting(name, format!("cannot be used: {}", summary(&cause))))?;
        Ok(Constraint(Matcher::new(Ok(parser))))
    }
}

/// How far a text has come within its constraint.
pub struct Constraint(Matcher);

impl Clone for Constraint {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Constraint {
    /// The name of the setting that constrains the text, if one does, and its rule in Lark.
    pub fn grammar(settings: &Settings) -> Option<(&'static str, String)> {
        if let Some(regex) = &settings.regex {
            return Some(("regex", format!("/{}/", llguidance::regex_to_lark(regex, ""))));
        }
        if let Some(mut schema) = settings.json_schema.clone() {
            if let Value::Object(keywords) = &mut schema {
                // Left free to add white space, GPT-2 does little else.
                let layout =
                    json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
                keywords.entry("x-guidance").or_insert(layout);
            }
            return Some(("json_schema", format!("%json {schema}")));
        }
        let choices: Vec<_> = settings.choice.iter().map(|choice| json!(choice).to_string()).collect();
        (!choices.is_empty()).then(|| ("choice", format!("CHOICE\nCHOICE: {}", choices.join(" | "))))
    }

    pub fn allowed(&mut self) -> Result<SimpleVob> {
        self.0.compute_mask_or_eos().map_err(failed)
    }

    /// Moves past `token`, and tells whether nothing more may follow.
    pub fn advance(&mut self, token: u32) -> Result<bool> {
        self.0.consume_token(token).map_err(failed)?;
        Ok(self.0.is_stopped())
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Input(format!("the constraint cannot be met: {}", summary(&cause)))
}

/// llguidance follows its message with the grammar that we wrote, which the user never saw.
fn summary(cause: &impl std::fmt::Display) -> String {
    let text = cause.to_string();
    let text = text
        .strip_prefix("at ")
        .and_then(|rest| rest.split_once("): "))
        .map_or(text.as_str(), |(_, rest)| rest);
    let lines = text.lines().take_while(|line| !line.contains(" | ") && !line.starts_with("<state>"));
    lines.map(str::trim).collect::<Vec<_>>().join(" ")
}
