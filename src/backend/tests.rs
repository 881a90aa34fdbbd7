use candle_core::{DType, Device};

use super::candle::CandleBackend;
use super::cpu::{Bits, CpuBackend};
use super::*;
use crate::Checkpoint;

#[path = "../../tests/suite/distance.rs"]
mod distance;

fn tiny() -> Checkpoint {
    Checkpoint::open(&concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/checkpoints/plain").into())
        .unwrap()
}

fn step(backend: &mut dyn Backend, feeds: &[Feed<'_>]) -> Vec<Vec<f32>> {
    backend.step(feeds, Pass::Full, &mut Team::new(2).unwrap()).unwrap().into_iter().map(Vec::from).collect()
}

fn feed(cache: CacheId, position: usize, tokens: &[u32], logits: usize) -> Feed<'_> {
    Feed { cache, position, tokens, logits }
}

/// Ragged steps, a fork and a rewrite, against each sequence computed whole and alone.
fn largest_error(backend: &mut dyn Backend) -> f32 {
    let tokens: Vec<u32> = (0..30).map(|index| index * 37 % 280).collect();
    let branch = [&tokens[..9], &[5, 6]].concat();
    let mut expected = step(backend, &[feed(7, 0, &tokens, 30)]);
    let ends =
        [&branch[..], &tokens[20..23], &tokens[5..9]].map(|tokens| step(backend, &[feed(8, 0, tokens, 1)]));
    expected.splice(12..12, [ends[1][0].clone(), ends[2][0].clone()]);
    expected.splice(14..14, ends[0].clone());

    let mut actual = step(
        backend,
        &[feed(1, 0, &tokens[..12], 12), feed(2, 0, &tokens[20..23], 1), feed(3, 0, &tokens[5..9], 1)],
    );
    backend.fork(1, 4, 9);
    step(backend, &[feed(4, 9, &branch[9..10], 0), feed(1, 12, &[1, 2, 3], 0)]);
    actual.extend(step(backend, &[feed(4, 10, &branch[10..], 1), feed(1, 12, &tokens[12..], 18)]));
    assert_eq!(actual.len(), expected.len());
    actual.concat().iter().zip(expected.concat()).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

#[test]
fn a_row_of_the_tuned_engine_does_not_depend_on_its_step() {
    for bits in [Bits::Sixteen, Bits::Eight] {
        assert_eq!(
            largest_error(&mut CpuBackend::load(&tiny(), bits, None, &mut Team::new(1).unwrap()).unwrap()),
            0.0
        );
    }
}

#[test]
fn padding_and_sharing_leave_candles_logits_alone() {
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 1e-2)] {
        assert!(largest_error(&mut CandleBackend::load(&tiny(), Device::Cpu, dtype).unwrap()) < tolerance);
    }
}

#[test]
fn the_gpu_path_in_f16_stays_faithful_to_gpt2() {
    let checkpoint = Checkpoint::open(&"gpt2".into()).unwrap();
    let tokenizer = crate::Tokenizer::load(&checkpoint.folder, checkpoint.config.vocab_size).unwrap();
    let tokens = &tokenizer.encode(include_str!("../../tests/fixtures/prose.txt")).unwrap()[..200];
    let logits = |dtype| {
        step(&mut CandleBackend::load(&checkpoint, Device::Cpu, dtype).unwrap(), &[feed(0, 0, tokens, 200)])
    };
    let mut distance = distance::Distance::default();
    distance.add(&logits(DType::F32), &logits(DType::F16));
    assert!(distance.mean_kl() <= 1e-4 && distance.same_top_token() >= 0.98, "{distance:?}");
}
