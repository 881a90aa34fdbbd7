//! The machine's ceilings, as JSON: how fast it reads memory, and multiplies 16-bit integers.
//!
//!     cargo bench --bench limits -- [THREADS]

#[allow(dead_code, unused_imports, reason = "only the engine's multiply and prefetch are needed")]
#[path = "../src/simd/mod.rs"]
mod simd;

use std::hint::black_box;
use std::time::Instant;

use fearless_simd::{i16x32, i32x16, prelude::*};
use simd::{InstructionSet, Isa, dispatch, prefetch};

/// About the size of GPT-2's 16-bit weights, so that caches help the probe as they help the model.
const BYTES: usize = 256 << 20;
const STREAMS: usize = 4;
const MULTIPLY_ROUNDS: usize = 50_000;

fn main() -> anyhow::Result<()> {
    let given = std::env::args().nth(1).and_then(|threads| threads.parse().ok());
    let threads = given.unwrap_or(std::thread::available_parallelism()?.get());
    let mut memory = memmap2::MmapMut::map_anon(BYTES)?;
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage)?;
    memory.fill(1);
    let lines: &[[i32; 16]] = bytemuck::cast_slice(&memory);
    let share = lines.len() / threads;
    let bytes = best_rate(threads, |thread| dispatch!(simd => read(simd, &lines[thread * share..][..share])));
    let multiplies = best_rate(threads, |_| dispatch!(simd => multiply(simd)));
    let set = InstructionSet::current().name();
    println!(
        r#"{{"instruction_set": "{set}", "bytes_per_second": {bytes}, "multiplies_per_second": {multiplies}}}"#
    );
    Ok(())
}

/// `work` returns how much it did.
fn best_rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let rate = |_| {
        let (start, work) = (Instant::now(), &work);
        let done: usize = std::thread::scope(|scope| {
            let running: Vec<_> = (0..threads)
                .map(|thread| scope.spawn(move || (0..8).map(|_| work(thread)).sum::<usize>()))
                .collect();
            running.into_iter().filter_map(|thread| thread.join().ok()).sum()
        });
        done as f64 / start.elapsed().as_secs_f64()
    };
    (0..7).map(rate).fold(0.0, f64::max)
}

#[inline(always)]
fn read<S: Isa>(simd: S, lines: &[[i32; 16]]) -> usize {
    let (length, mut sum) = (lines.len() / STREAMS, i32x16::splat(simd, 0));
    for index in 0..length {
        for stream in 0..STREAMS {
            let line = &lines[stream * length + index];
            prefetch(line.as_ptr().cast::<u8>().wrapping_add(2048));
            sum += i32x16::load_array_ref(simd, line);
        }
    }
    black_box(sum);
    size_of_val(lines)
}

/// The kernel's tile, with nothing else to do.
#[inline(always)]
fn multiply<S: Isa>(simd: S) -> usize {
    const ROWS: usize = 6;
    let inputs = black_box([[1; ROWS]; 64]);
    let weights = black_box([i16x32::splat(simd, 2); 4]);
    let panels = (S::SUMS_IN_REGISTERS / ROWS).max(1);
    let mut sums = [[i32x16::splat(simd, 0); ROWS]; 4];
    for _ in 0..MULTIPLY_ROUNDS {
        for pairs in &inputs {
            for (row, &pair) in pairs.iter().enumerate() {
                for panel in 0..panels {
                    sums[panel][row] = simd.dot_add(sums[panel][row], pair, weights[panel]);
                }
            }
        }
    }
    black_box(sums);
    MULTIPLY_ROUNDS * inputs.len() * ROWS * panels * 32
}
