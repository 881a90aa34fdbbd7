//! The choices made when a model is loaded.

use std::path::PathBuf;
use std::str::FromStr;

use crate::checkpoint::Source;
use crate::{Error, Result};

const MOST_THREADS: usize = 1024;

/// Which model to load, and how to run it.
#[derive(Clone)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None, next_help_heading = "Model"))]
pub struct LoadOptions {
    /// Where the model comes from.
    #[cfg_attr(feature = "cli", command(flatten))]
    pub source: Source,
    /// auto, cpu, cuda, cuda:N or metal; auto takes a GPU that is built in and present
    #[cfg_attr(feature = "cli", arg(long, default_value = "auto"))]
    pub device: Device,
    /// The bits in a weight
    #[cfg_attr(feature = "cli", arg(long, value_enum, default_value_t, value_name = "BITS"))]
    pub precision: Precision,
    /// The number of CPU threads; by default, the usable cores
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub threads: Option<usize>,
    /// Where packed weights are kept between runs. With `None` they are packed on every load.
    #[cfg_attr(feature = "cli", arg(skip = LoadOptions::default().pack_folder))]
    pub pack_folder: Option<PathBuf>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        let chosen = std::env::var_os("NEXT_TOKEN_CACHE").filter(|folder| !folder.is_empty());
        let pack_folder = chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("next-token")));
        Self {
            source: Source::default(),
            device: Device::Auto,
            precision: Precision::default(),
            threads: None,
            pack_folder,
        }
    }
}

impl LoadOptions {
    pub(super) fn thread_count(&self) -> Result<usize> {
        match self.threads {
            None => Ok(std::thread::available_parallelism().map_or(1, usize::from)),
            Some(threads @ 1..=MOST_THREADS) => Ok(threads),
            Some(threads) => {
                Err(Error::setting("threads", format!("must be from 1 to {MOST_THREADS}, not {threads}")))
            }
        }
    }
}

/// The bits in a weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Precision {
    /// Fast, and indistinguishable from f32
    #[default]
    #[cfg_attr(feature = "cli", value(name = "16"))]
    Sixteen = 16,
    /// Smaller and faster, and still close
    #[cfg_attr(feature = "cli", value(name = "8"))]
    Eight = 8,
    /// The plain f32 model
    #[cfg_attr(feature = "cli", value(name = "32"))]
    ThirtyTwo = 32,
}

/// Where the model runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// A GPU if one is built in and present, or else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
    /// Apple's GPU.
    Metal,
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "metal" => Ok(Self::Metal),
            _ => name
                .strip_prefix("cuda:")
                .and_then(|number| number.parse().ok())
                .map(Self::Cuda)
                .ok_or("expected auto, cpu, cuda, cuda:N or metal"),
        }
    }
}

impl Device {
    pub(super) fn open(self) -> Result<candle_core::Device> {
        use candle_core::Device as Candle;
        match self {
            Self::Auto => Ok(Self::Cuda(0).open().or_else(|_| Self::Metal.open()).unwrap_or(Candle::Cpu)),
            Self::Cpu => Ok(Candle::Cpu),
            Self::Cuda(number) => open_gpu("cuda", cfg!(feature = "cuda"), || Candle::new_cuda(number)),
            Self::Metal => open_gpu("metal", cfg!(feature = "metal"), || Candle::new_metal(0)),
        }
    }
}

fn open_gpu(
    feature: &str,
    built_in: bool,
    open: impl Fn() -> candle_core::Result<candle_core::Device>,
) -> Result<candle_core::Device> {
    if !built_in {
        return Err(Error::Device(format!(
            "this build has no {feature} support; build it with `--features {feature}`"
        )));
    }
    open().map_err(|cause| {
        let cause = Error::from(cause);
        Error::Device(format!(
            "cannot open the {feature} device; check the card and its driver, or use --device cpu ({cause})"
        ))
    })
}
