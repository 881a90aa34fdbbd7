//! `generate serve`.

use anyhow::Result;
use next_token::server::{Server, ServerOptions};
use next_token::{Limits, LoadOptions};

use super::Status;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: ServerOptions,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    model: LoadOptions,
}

impl Args {
    pub fn run(self, status: Status) -> Result<()> {
        let server = Server::bind(self.server)?;
        let mut model = status.load(self.model)?;
        status.note(format_args!("serving {} at http://{}", model.info().name, server.address()));
        Ok(server.serve(&mut model, self.limits)?)
    }
}
