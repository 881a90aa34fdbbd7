#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    next_token_fuzz::generate_with("pickle-zip", "pytorch_model.bin", data.get(1..).unwrap_or_default()).ok();
});
