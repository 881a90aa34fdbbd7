#![no_main]

use std::cell::RefCell;

use next_token::batch::{Batch, Destination};
use next_token::records::{Input, OutputFormat};
use next_token::{Limits, Model, Settings};
use next_token_fuzz::{copy_of, fixture, load};

thread_local!(static MODEL: RefCell<Model> = RefCell::new(load(&fixture("checkpoints/plain")).unwrap()));

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, content)) = data.split_first() else { return };
    let files = [
        ("out.jsonl", OutputFormat::Json),
        ("out.jsonl", OutputFormat::Csv),
        ("out.jsonl.state", OutputFormat::Json),
    ];
    let (folder, (file, format)) = (copy_of("format-1"), files[usize::from(choice) % files.len()]);
    std::fs::write(folder.path().join(file), content).unwrap();
    if format == OutputFormat::Csv {
        let state = folder.path().join("out.jsonl.state");
        std::fs::write(&state, std::fs::read_to_string(&state).unwrap().replace("\"json\"", "\"csv\""))
            .unwrap();
    }
    let input = Input::open(&folder.path().join("in.jsonl"), &Default::default()).unwrap();
    let batch =
        Batch::new(input, Settings { max_new_tokens: 12, top_p: 0.9, ..Settings::default() }, None).unwrap();
    let destination = Destination::File { path: &folder.path().join("out.jsonl"), overwrite: false };
    MODEL.with_borrow_mut(|model| batch.run(model, Limits::default(), (destination, format), |_, _| ()).ok());
});
