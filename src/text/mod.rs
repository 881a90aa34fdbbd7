//! Between text and token ids.

mod special;
mod stream;
mod tokenizer;

pub use stream::{Stops, TextStream};
pub use tokenizer::Tokenizer;
