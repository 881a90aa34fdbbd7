#![no_main]

use std::cell::RefCell;

use next_token::{Engine, Job, Limits, Model, Prompt, Request, Settings};
use next_token_fuzz::{fixture, load};

thread_local!(static MODEL: RefCell<Model> = RefCell::new(load(&fixture("checkpoints/plain")).unwrap()));

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(overrides) = serde_json::from_slice(data.get(1..).unwrap_or_default()) else { return };
    let Ok(mut settings) = Settings::default().overridden(&overrides) else { return };
    // Asking for much work is not a hang.
    (settings.max_new_tokens, settings.num_samples) =
        (settings.max_new_tokens.min(40), settings.num_samples.min(3));
    MODEL.with_borrow_mut(|model| {
        let job = Job::new((), Request::new(model.info(), Prompt::Text("the é "), &settings), 0);
        Engine::new(model, Limits::default()).in_order(std::iter::once(Ok(job))).for_each(drop);
    });
});
