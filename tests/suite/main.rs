//! Tests of the library and the real binary, in one program so that it is linked once.

mod batch;
mod checkpoints;
mod command;
mod decoding;
mod distance;
mod docs;
mod explain;
mod harness;
mod hub;
mod input_files;
mod made_up;
mod pack_file;
mod reference;
mod replay;
mod resume;
mod score;
#[cfg(feature = "server")]
mod server;
