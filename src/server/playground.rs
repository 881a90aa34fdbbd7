//! The page at `/`, and the trace of one step that it draws.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::header;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::choice::token_name;
use super::parameters::Fields;
use super::{ApiError, App, worker};
use crate::{Event, Prompt, Request, Settings, Token};

const ROWS: usize = 12;

const FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("playground/index.html")),
    ("/playground.css", "text/css; charset=utf-8", include_str!("playground/playground.css")),
    ("/playground.js", "text/javascript; charset=utf-8", include_str!("playground/playground.js")),
];

pub fn files() -> Router<Arc<App>> {
    let policy = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'";
    FILES.into_iter().fold(Router::new(), |router, (path, kind, content)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, policy),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        router.route(path, get((headers, content)))
    })
}

/// Explains the step after `prompt` and the generated `token_ids`.
pub async fn explain(
    State(app): State<Arc<App>>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Json<Value>, ApiError> {
    let mut fields = Fields::parse(&body?)?;
    let prompt: String = fields.take("prompt")?.unwrap_or_default();
    let generated: Vec<u32> = fields.take("token_ids")?.unwrap_or_default();
    let (info, settings) = (app.info.clone(), Settings { max_new_tokens: 1, ..fields.into_settings()? });
    let prepare = move || {
        let mut request = Request::new(&info, Prompt::Text(&prompt), &settings)?;
        if !generated.is_empty() {
            request =
                Request::new(&info, Prompt::Ids(&[request.prompt_ids(), &generated].concat()), &settings)?;
        }
        Ok(vec![(Arc::new(request.with_traces()), settings.seed.unwrap_or(0))])
    };
    let (_, mut events) = app.queue.submit(1, prepare).await?;
    let trace = match events.receiver.recv().await {
        Some((_, Event::Token(Token { trace: Some(trace), .. }))) => trace,
        Some((_, Event::Done(Err(error)))) => return Err(error.into()),
        _ => return Err(worker::broken()),
    };
    let mut step = trace.explain(ROWS, |id| token_name(&app.info.tokenizer, id));
    // The page does its own draws, so a token that is there only for having been picked joins the rest.
    step.rows.extract_if(.., |row| row.rank > ROWS).for_each(|row| step.rest.add(&row));
    Ok(Json(
        json!({"rows": step.rows, "rest": step.rest, "kept": step.kept.len(), "kept_mass": step.kept_mass, "entropy": step.entropy}),
    ))
}
