//! The three ways to give one prompt.

use std::fs::File;
use std::io::{IsTerminal, stdin};
use std::path::{Path, PathBuf};

use next_token::records::read_prompt;
use next_token::{Error, Result};

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct PromptArgs {
    /// The text to continue; piped input works too
    #[arg(long, short, allow_hyphen_values = true, value_name = "TEXT")]
    prompt: Option<String>,
    /// A file that holds the prompt; one final line end is dropped
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
}

impl PromptArgs {
    pub fn read(self) -> Result<String> {
        match (self.prompt, self.prompt_file) {
            (Some(prompt), _) => Ok(prompt),
            (_, Some(path)) if path != Path::new("-") => match File::open(&path) {
                Ok(file) => read_prompt(file, &path),
                Err(cause) => Err(Error::Io { path, cause }),
            },
            (_, None) if stdin().is_terminal() => {
                let problem = "is missing; try: generate --prompt \"The weather in Paris is\"".into();
                Err(Error::Setting { name: "prompt", problem })
            }
            _ => read_prompt(stdin(), Path::new("standard input")),
        }
    }
}
