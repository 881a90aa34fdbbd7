//! Loading: from options to a back end, a tokenizer and a team of threads.

use std::sync::{Arc, OnceLock};

use candle_core::DType;

use super::options::{Device, LoadOptions, Precision};
use crate::backend::candle::CandleBackend;
use crate::backend::cpu::{Bits, CpuBackend};
use crate::backend::{Backend, Feed, Pass};
use crate::checkpoint::{Checkpoint, Config};
use crate::sampling::ConstraintCompiler;
use crate::simd::InstructionSet;
use crate::team::Team;
use crate::text::Tokenizer;
use crate::{Error, Result};

/// What is known of a model apart from its weights. Any thread can prepare requests from it.
pub struct ModelInfo {
    /// The name or folder that it was loaded by.
    pub name: String,
    /// The hub revision that was asked for.
    pub revision: String,
    /// Its files and shape.
    pub checkpoint: Checkpoint,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// The precision that it runs at.
    pub precision: Precision,
    /// Where it runs: `cuda`, `metal`, `candle` for the f32 model on the CPU, or the tuned
    /// engine's instruction set.
    pub runs_on: &'static str,
    /// The number of threads.
    pub threads: usize,
    /// The bytes of weights that one step reads.
    pub weight_bytes: usize,
    constraints: OnceLock<ConstraintCompiler>,
}

impl ModelInfo {
    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.checkpoint.config
    }

    pub(super) fn constraint_compiler(&self) -> Result<&ConstraintCompiler> {
        if let Some(compiler) = self.constraints.get() {
            return Ok(compiler);
        }
        let tokens = (0..self.config().vocab_size as u32).map(|id| self.tokenizer.bytes(id).to_vec());
        let compiler = ConstraintCompiler::new(tokens.collect(), self.tokenizer.end_of_text())?;
        Ok(self.constraints.get_or_init(|| compiler))
    }
}

/// A loaded model.
pub struct Model {
    pub(super) backend: Box<dyn Backend>,
    pub(super) team: Team,
    info: Arc<ModelInfo>,
}

impl Model {
    /// Loads a hub id, a short name such as `gpt2` or a folder, with the default options.
    pub fn load(name: &str) -> Result<Self> {
        Self::load_with(&LoadOptions { source: name.into(), ..LoadOptions::default() })
    }

    /// Loads a model with the given options.
    pub fn load_with(options: &LoadOptions) -> Result<Self> {
        let threads = options.thread_count()?;
        let precision = options.precision;
        let only_the_cpu_can = options.device == Device::Auto && precision == Precision::Eight;
        let device = if only_the_cpu_can { Device::Cpu } else { options.device }.open()?;
        if !device.is_cpu() && precision == Precision::Eight {
            return Err(Error::setting(
                "precision",
                "8 runs only on the CPU; use 16 or 32, or add --device cpu",
            ));
        }
        let checkpoint = Checkpoint::open(&options.source)?;
        let mut team = Team::new(threads)
            .map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))?;
        let runs_on = match precision {
            _ if device.is_cuda() => "cuda",
            _ if device.is_metal() => "metal",
            Precision::ThirtyTwo => "candle",
            _ => InstructionSet::current().name(),
        };
        let (backend, tokenizer) = std::thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::load(&checkpoint.folder, checkpoint.config.vocab_size));
            let backend = load_backend(&checkpoint, device, options, &mut team);
            (backend, tokenizer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let (backend, tokenizer) = (backend?, tokenizer?);
        let (name, weight_bytes) = (options.source.model.clone(), backend.weight_bytes());
        let info = ModelInfo {
            name,
            revision: options.source.revision.clone(),
            checkpoint,
            tokenizer,
            precision,
            runs_on,
            threads,
            weight_bytes,
            constraints: OnceLock::new(),
        };
        Ok(Self { backend, team, info: Arc::new(info) })
    }

    /// The model's name, shape and tokenizer.
    pub fn info(&self) -> &Arc<ModelInfo> {
        &self.info
    }

    /// The logits after each of `tokens`, which must fit the window.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        self.info.check_prompt(tokens, self.info.config().n_positions)?;
        let feed = Feed { cache: 0, position: 0, tokens, logits: tokens.len() };
        let rows = self.backend.step(&[feed], Pass::Full, &mut self.team)?;
        let logits = rows.into_iter().map(<[f32]>::to_vec).collect();
        self.backend.release(0);
        Ok(logits)
    }
}

fn load_backend(
    checkpoint: &Checkpoint,
    device: candle_core::Device,
    options: &LoadOptions,
    team: &mut Team,
) -> Result<Box<dyn Backend>> {
    let packs = options.pack_folder.as_deref();
    Ok(match options.precision {
        Precision::ThirtyTwo => Box::new(CandleBackend::load(checkpoint, device, DType::F32)?),
        Precision::Sixteen if !device.is_cpu() => {
            Box::new(CandleBackend::load(checkpoint, device, DType::F16)?)
        }
        Precision::Sixteen => Box::new(CpuBackend::load(checkpoint, Bits::Sixteen, packs, team)?),
        Precision::Eight => Box::new(CpuBackend::load(checkpoint, Bits::Eight, packs, team)?),
    })
}
