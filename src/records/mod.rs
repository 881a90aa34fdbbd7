//! Files of prompts in, and files of results out.

mod input;
mod json;
mod passages;
mod result;
mod table;
mod text;
mod writer;

pub use input::{Input, InputFormat, InputOptions, InputRecord, LARGEST_RECORD, Survey};
pub use result::ResultRecord;
pub use text::read_prompt;
pub use writer::{Encoder, OutputFormat};

/// A column's or field's name as we compare it: `Top P` is `top_p`.
pub(crate) fn canonical(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}
