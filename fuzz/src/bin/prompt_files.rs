#![no_main]

use next_token::records::{Input, InputOptions, read_prompt};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, content)) = data.split_first() else { return };
    let suffix = [".txt", ".json", ".csv", ".tsv"][usize::from(choice) % 4];
    let file = tempfile::Builder::new().suffix(suffix).tempfile().unwrap();
    std::fs::write(&file, content).unwrap();
    read_prompt(content, file.path()).ok();
    let options = InputOptions { column: (choice & 4 != 0).then(|| "text".into()), input_format: None };
    if let Ok(input) = Input::open(file.path(), &options) {
        input.survey().ok();
        input.passages().unwrap().map_while(Result::ok).for_each(drop);
    }
});
