#![no_main]

const FILES: [(&str, &str); 8] = [
    ("plain", "model.safetensors"),
    ("plain", "config.json"),
    ("plain", "generation_config.json"),
    ("plain", "tokenizer_config.json"),
    ("shards", "model.safetensors.index.json"),
    ("vocab-and-merges", "merges.txt"),
    ("vocab-and-merges", "vocab.json"),
    ("added-tokens-file", "added_tokens.json"),
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, content)) = data.split_first() else { return };
    let (checkpoint, file) = FILES[usize::from(choice) % FILES.len()];
    next_token_fuzz::generate_with(checkpoint, file, content).ok();
});
