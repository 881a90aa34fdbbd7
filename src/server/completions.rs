//! `POST /v1/completions`.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use serde::Serialize;

use super::choice::{Choice, ChoiceBuilder};
use super::parameters::Parameters;
use super::worker::Events;
use super::{ApiError, App};
use crate::{Request, derive_seed, fresh_seed};

#[derive(Clone, Serialize)]
struct Reply {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<Choice>,
    usage: Option<Usage>,
}

#[derive(Clone, Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

/// A request that the engine is working on.
struct Running {
    /// A reply with no choices yet.
    blank: Reply,
    events: Events,
    choices: Vec<ChoiceBuilder>,
    prompt_tokens: usize,
}

pub async fn create(
    State(app): State<Arc<App>>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, ApiError> {
    let parameters = Arc::new(Parameters::parse(&body?)?);
    let mut running = Running::start(&app, &parameters).await?;
    if parameters.stream {
        return Ok(running.stream(parameters.stream_usage));
    }
    while running.advance().await?.is_some() {}
    let choices = running.choices.iter_mut().map(ChoiceBuilder::take).collect();
    Ok(Json(Reply { choices, ..running.usage() }).into_response())
}

impl Running {
    async fn start(app: &App, parameters: &Arc<Parameters>) -> Result<Self, ApiError> {
        let (info, shared, count) = (app.info.clone(), parameters.clone(), parameters.settings.num_samples);
        let prepare = move || {
            let Parameters { prompts, settings, echo, .. } = &*shared;
            let (seed, mut samples) = (settings.seed.unwrap_or_else(fresh_seed), Vec::new());
            for (index, prompt) in (0..).zip(prompts) {
                let request = Request::new(&info, prompt.borrowed(), settings)?;
                let request = Arc::new(if *echo && settings.logprobs.is_some() {
                    request.with_prompt_scores()
                } else {
                    request
                });
                samples.extend((0..count).map(|sample| (request.clone(), derive_seed(seed, index, sample))));
            }
            Ok(samples)
        };
        let (samples, events) = app.queue.submit(parameters.prompts.len() * count, prepare).await?;
        let prompt_tokens =
            samples.iter().step_by(count).map(|(request, _)| request.prompt_ids().len()).sum();
        let choice = |(index, sample)| {
            ChoiceBuilder::new(index, sample, &parameters.prompts[index / count], parameters.echo)
        };
        let (id, model) = (format!("cmpl-{:032x}", rand::random::<u128>()), app.info.name.clone());
        let blank = Reply {
            id,
            object: "text_completion",
            created: super::now(),
            model,
            choices: Vec::new(),
            usage: None,
        };
        Ok(Self {
            blank,
            events,
            choices: samples.into_iter().enumerate().map(choice).collect(),
            prompt_tokens,
        })
    }

    /// Takes in the next event and returns whose it was, or `None` when all choices are done.
    async fn advance(&mut self) -> Result<Option<usize>, ApiError> {
        let Some((index, event)) = self.events.receiver.recv().await else { return Ok(None) };
        self.choices[index].add(event)?;
        Ok(Some(index))
    }

    fn usage(&self) -> Reply {
        let (prompt_tokens, completion_tokens) =
            (self.prompt_tokens, self.choices.iter().map(|choice| choice.generated).sum());
        let usage =
            Usage { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens };
        Reply { usage: Some(usage), ..self.blank.clone() }
    }

    fn stream(self, with_usage: bool) -> Response {
        let chunks = futures::stream::unfold(Some(self), move |running| async move {
            let (mut running, event) = (running?, sse::Event::default());
            match running.advance().await {
                Ok(Some(index)) => {
                    let chunk =
                        Reply { choices: vec![running.choices[index].take()], ..running.blank.clone() };
                    Some((event.json_data(chunk), Some(running)))
                }
                Ok(None) => with_usage.then(|| (event.json_data(running.usage()), None)),
                Err(error) => Some((event.json_data(error.body()), None)),
            }
        });
        Sse::new(chunks.chain(futures::stream::iter([Ok(sse::Event::default().data("[DONE]"))])))
            .into_response()
    }
}
