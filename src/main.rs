//! The `generate` command.

mod cli;

use std::io::{self, Write};
use std::process::ExitCode;

use next_token::Error;

fn main() -> ExitCode {
    let Err(error) = cli::Cli::from_arguments().run() else { return ExitCode::SUCCESS };
    let (message, status) = match (error.downcast_ref(), error.downcast_ref::<io::Error>()) {
        (Some(Error::Setting { name, problem }), _) => (format!("--{} {problem}", name.replace('_', "-")), 2),
        // Whoever was reading has all that they want.
        (Some(Error::Io { cause, .. }), _) | (_, Some(cause))
            if cause.kind() == io::ErrorKind::BrokenPipe =>
        {
            return ExitCode::SUCCESS;
        }
        (_, Some(cause)) => (format!("cannot write the output: {cause}"), 1),
        _ => (format!("{error:#}"), 1),
    };
    writeln!(io::stderr(), "error: {message}").ok();
    ExitCode::from(status)
}
