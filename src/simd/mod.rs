//! Vector code, written once and compiled for each instruction set.
//!
//! Every vector has 16 lanes on every CPU and every multiply-add is fused, so all instruction
//! sets give the same bits. Functions generic over [`Isa`] must be `#[inline(always)]` and
//! reached through [`dispatch!`], or they lose their instructions.
#![allow(unsafe_code)]

pub mod math;

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256i, __m512i, _mm256_set1_epi32};
use std::sync::LazyLock;

use fearless_simd::{Fallback, Level, f32x16, i16x32, i32x16, prelude::*};

/// The number of 32-bit values in a vector.
pub const LANES: usize = 16;

/// One vector's worth of floats in memory.
pub type Lanes = [f32; LANES];

/// What the integer kernel needs from an instruction set beyond portable vectors.
pub trait Isa: Simd {
    /// How many 16-lane sums fit in registers beside several vectors of weights.
    const SUMS_IN_REGISTERS: usize = 4;

    /// Adds to each lane of `sum` the dot product of that lane's two 16-bit weights with `pair`.
    #[inline(always)]
    fn dot_add(self, sum: i32x16<Self>, pair: i32, weights: i16x32<Self>) -> i32x16<Self> {
        sum + weights.pairwise_dot_product(i32x16::splat(self, pair).bitcast::<i16x32<Self>>())
    }
}

impl Isa for Fallback {}

#[cfg(target_arch = "aarch64")]
impl Isa for fearless_simd::Neon {}

#[cfg(target_arch = "x86_64")]
impl Isa for fearless_simd::Avx2 {
    #[inline(always)]
    fn dot_add(self, sum: i32x16<Self>, pair: i32, weights: i16x32<Self>) -> i32x16<Self> {
        let ((low, high), weights) = (sum.split(), weights.split());
        // SAFETY: holding an `Avx2` token proves that the CPU has it.
        let [low, high] =
            unsafe { vpmaddwd_add([low.into(), high.into()], pair, [weights.0.into(), weights.1.into()]) };
        self.combine_i32x8(low.simd_into(self), high.simd_into(self))
    }
}

/// Assembly, and not marked `pure`, because LLVM reorders the work until the sums no longer fit in
/// registers. With both multiplies first, they lose their ports to the adds less often.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
fn vpmaddwd_add([mut low, mut high]: [__m256i; 2], pair: i32, weights: [__m256i; 2]) -> [__m256i; 2] {
    // SAFETY: register-only instructions, which this function's features allow.
    unsafe {
        std::arch::asm!(
            "vpmaddwd {product}, {pair}, {low_weights}",
            "vpmaddwd {pair}, {pair}, {high_weights}",
            "vpaddd {low}, {low}, {product}",
            "vpaddd {high}, {high}, {pair}",
            low = inout(ymm_reg) low,
            high = inout(ymm_reg) high,
            pair = inout(ymm_reg) _mm256_set1_epi32(pair) => _,
            low_weights = in(ymm_reg) weights[0],
            high_weights = in(ymm_reg) weights[1],
            product = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    [low, high]
}

#[cfg(target_arch = "x86_64")]
impl Isa for fearless_simd::Avx512 {
    const SUMS_IN_REGISTERS: usize = 24;

    #[inline(always)]
    fn dot_add(self, sum: i32x16<Self>, pair: i32, weights: i16x32<Self>) -> i32x16<Self> {
        // SAFETY: holding an `Avx512` token proves that the CPU has VNNI.
        unsafe { vpdpwssd(sum.into(), i32x16::splat(self, pair).into(), weights.into()) }.simd_into(self)
    }
}

/// Assembly, because LLVM splits the intrinsic into a multiply and an add.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn vpdpwssd(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: one register-only instruction, which this function's features allow.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {0}, {1}, {2}",
            inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// An instruction set that this CPU is known to have.
#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    Portable(Fallback),
}

impl InstructionSet {
    /// The sets that this CPU has, fastest first.
    pub fn available() -> Vec<Self> {
        let level = Level::new();
        let sets = [
            #[cfg(target_arch = "x86_64")]
            level.as_avx512().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            level.as_avx2().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            level.as_neon().map(Self::Neon),
            Some(Self::Portable(Fallback::new())),
        ];
        sets.into_iter().flatten().collect()
    }

    /// The set that `NEXT_TOKEN_SIMD` names if the CPU has it, or else the fastest.
    pub fn current() -> Self {
        static CURRENT: LazyLock<InstructionSet> = LazyLock::new(|| {
            let wanted = std::env::var("NEXT_TOKEN_SIMD").unwrap_or_default();
            let sets = InstructionSet::available();
            *sets.iter().find(|set| set.name() == wanted).unwrap_or(&sets[0])
        });
        *CURRENT
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }
}

/// Evaluates an expression with `simd` bound to the token of the current (or a given) set.
macro_rules! dispatch {
    ($simd:ident => $body:expr) => {
        $crate::simd::dispatch!($crate::simd::InstructionSet::current(), $simd => $body)
    };
    ($set:expr, $simd:ident => $body:expr) => {{
        use fearless_simd::Simd as _;
        use $crate::simd::InstructionSet as Set;
        match $set {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512($simd) => $simd.vectorize(#[inline(always)] || $body),
            #[cfg(target_arch = "x86_64")]
            Set::Avx2($simd) => $simd.vectorize(#[inline(always)] || $body),
            #[cfg(target_arch = "aarch64")]
            Set::Neon($simd) => $simd.vectorize(#[inline(always)] || $body),
            Set::Portable($simd) => $simd.vectorize(#[inline(always)] || $body),
        }
    }};
}
pub(crate) use dispatch;

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch is a hint that never faults and reads nothing into the program.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

#[inline(always)]
pub fn load<S: Simd>(simd: S, lanes: &Lanes) -> f32x16<S> {
    f32x16::load_array_ref(simd, lanes)
}

#[inline(always)]
pub fn splat<S: Simd>(simd: S, value: f32) -> f32x16<S> {
    f32x16::splat(simd, value)
}

/// The numbers 0 to 15.
#[inline(always)]
pub fn lane_numbers<S: Simd>(simd: S) -> i32x16<S> {
    i32x16::load_array(simd, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15])
}
