//! Files of prompts in, and files of results out.

mod result;
mod text;

pub use result::ResultRecord;
pub use text::read_prompt;
