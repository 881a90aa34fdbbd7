//! The command line: flags in, library calls, text out.

mod batch;
mod bench;
mod explain;
mod explain_tables;
mod generate;
mod prompt;
mod score;
#[cfg(feature = "server")]
mod serve;
mod status;
mod table;

use anyhow::Result;
use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};

use status::Status;

const EXAMPLES: &str = "\
Examples:
  generate --prompt \"The weather in Paris is\" --temperature 0.7 --top-p 0.9
  generate batch prompts.txt --output results.jsonl
  generate explain --prompt \"The weather in Paris is\" --temperature 0.7 --top-p 0.9
  generate score text.txt --by word
  generate serve";

/// Generate text with GPT-2: fast, faithful to the f32 model, and replayable from a seed
#[derive(Parser)]
#[command(name = "generate", version, after_help = EXAMPLES, max_term_width = 110)]
#[command(args_conflicts_with_subcommands = true, allow_negative_numbers = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print no progress, seed, speed or notices
    #[arg(long, short, global = true)]
    quiet: bool,
    #[command(flatten)]
    generate: generate::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Run a file of prompts, in order, resuming where an earlier run stopped
    #[command(
        allow_negative_numbers = true,
        after_help = "Example:\n  generate batch prompts.csv --output results.jsonl --temperature 0.7 --seed 1"
    )]
    Batch(batch::Args),
    /// Trace how one token is picked, from logits to the draw
    #[command(
        allow_negative_numbers = true,
        after_help = "Example:\n  generate explain --logits \"sunny=3.5,rainy=2,cold=1.8\" --temperature 0.7 --top-p 0.9"
    )]
    Explain(explain::Args),
    /// Give the log-probability, surprisal and perplexity of texts, words or tokens
    #[command(
        after_help = "Example:\n  generate score sentences.csv --by word --bos --format csv > surprisal.csv"
    )]
    Score(score::Args),
    /// Serve the OpenAI completions API, and a playground at /
    #[cfg(feature = "server")]
    Serve(serve::Args),
    /// Measure tokens a second on this machine
    Bench(bench::Args),
    /// Print a script that completes this command's flags in a shell
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
}

/// Text for people, or JSON for programs.
#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Format {
    #[default]
    #[value(alias = "table")]
    Text,
    #[value(alias = "jsonl")]
    Json,
}

impl Cli {
    /// Exits if the usage is wrong, with a tip where clap took a stray word for a subcommand.
    pub fn from_arguments() -> Self {
        Self::try_parse().unwrap_or_else(|mut error| {
            if let Some(ContextValue::String(word)) = error.get(ContextKind::InvalidSubcommand) {
                let tip = match Self::command().find_subcommand(word) {
                    Some(_) => format!("put '{word}' first, and the flags after it"),
                    None => "to continue a text, give it after '--prompt'".into(),
                };
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
            }
            error.exit()
        })
    }

    pub fn run(self) -> Result<()> {
        let status = Status::new(self.quiet);
        // Output is flushed as it is made, and a batch resumes from any point, so just leave.
        ctrlc::set_handler(|| std::process::exit(130))?;
        match self.command {
            None => self.generate.run(status),
            Some(Command::Batch(args)) => args.run(status),
            Some(Command::Explain(args)) => args.run(status),
            Some(Command::Score(args)) => args.run(status),
            #[cfg(feature = "server")]
            Some(Command::Serve(args)) => args.run(status),
            Some(Command::Bench(args)) => args.run(status),
            Some(Command::Completions { shell }) => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "generate", &mut script);
                Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
            }
            Some(Command::Man) => Ok(clap_mangen::Man::new(Self::command()).render(&mut std::io::stdout())?),
        }
    }
}
