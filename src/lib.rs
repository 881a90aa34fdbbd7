//! A fast GPT-2 text generator whose output is faithful to the f32 model and replays from its seed.
//!
//! ```
//! # use next_token::{Model, Settings};
//! let mut model = Model::load("gpt2")?;
//! let settings = Settings { temperature: 0.7, top_p: 0.9, ..Settings::default() };
//! for token in model.generate("The weather in Paris is", &settings)? {
//!     print!("{}", token?.text);
//! }
//! # Ok::<(), next_token::Error>(())
//! ```
//!
//! [`Engine`] runs many sequences at once, and [`Gpt2`] is the plain f32 model on candle. The
//! library never prints.

mod backend;
pub mod batch;
mod checkpoint;
mod engine;
mod error;
pub mod explain;
pub mod records;
mod sampling;
pub mod scoring;
#[cfg(feature = "server")]
pub mod server;
mod simd;
mod team;
mod text;

pub use backend::candle::{Gpt2, KvCache};
pub use checkpoint::{Activation, Checkpoint, Config, DownloadProgress, ProgressCallback, Source};
pub use engine::{
    Completion, Device, Engine, Event, FinishReason, Generation, InOrder, Job, LONGEST_PROMPT, Limits,
    LoadOptions, Model, ModelInfo, Precision, Prompt, Request, Ticket, Token, Update,
};
pub use error::{Error, Result};
pub use sampling::{
    Alternative, Draft, Settings, TokenHealing, TokenScore, Trace, TracedToken, derive_seed, fresh_seed,
};
pub use text::Tokenizer;
